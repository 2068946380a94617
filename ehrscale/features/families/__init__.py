"""The built-in feature families, one module or folder each, and what several of them share."""
