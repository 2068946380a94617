"""From files to frames of cells."""
