"""The built-in learners, one module or folder each."""
