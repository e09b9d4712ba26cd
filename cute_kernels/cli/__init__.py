"""The `cute-kernels` command: `info`, `build` and `selftest`."""
