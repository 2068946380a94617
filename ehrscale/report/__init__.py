"""One self-contained page on a run or a study. It holds no ids and no patient's row."""
