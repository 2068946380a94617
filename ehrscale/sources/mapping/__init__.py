"""From frames of cells to events and labels."""
