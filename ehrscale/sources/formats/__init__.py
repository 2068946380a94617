"""The built-in sources. To add one, write its module here and import it in `sources/__init__`."""
