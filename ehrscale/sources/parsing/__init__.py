"""From cells to values: empty cells, ids, numbers and times."""
