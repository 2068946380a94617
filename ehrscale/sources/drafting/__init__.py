"""`ehrscale init`: a commented pipeline, drafted from a user's files."""
