"""The indexer's scorer on tcgen05. Start at kernel.py."""
