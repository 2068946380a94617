"""The versioned store: immutable parts, receipts that allow their reuse, and manifests."""
