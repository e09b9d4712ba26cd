"""Development tools, run as `python -m scripts.NAME` from the root of a checkout."""
