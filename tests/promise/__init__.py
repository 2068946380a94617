"""The first promise, under default settings: no wrong label, no leak, no misleading figure."""
