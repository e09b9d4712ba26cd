"""The operators as parts of a model."""
