"""The indexer's scorer on `mma.sync`. Start at kernel.py."""
