"""The indexer, which chooses the keys of sparse attention."""
