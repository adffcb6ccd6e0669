"""A run's files: its text, and those in its log folder. Nothing here imports Pax or JAX."""
