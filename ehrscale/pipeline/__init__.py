"""A pipeline: its spec, its file and its run."""
