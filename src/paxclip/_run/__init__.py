"""The files that paxclip keeps in a run's log folder. Nothing here imports Pax or JAX."""
