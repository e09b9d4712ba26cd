"""Runnable examples. Tests and scripts import them too."""
