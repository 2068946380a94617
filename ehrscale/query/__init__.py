"""Reading stored versions: selections, exports and predictions."""
