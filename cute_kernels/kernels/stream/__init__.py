"""The weight-streaming template, and the projections built from it."""
