"""Launch descriptions, compiling, the disk cache and the target GPU."""
