"""Pax's checkpoints: what they hold, whether they are whole, and whether they fit a config."""
