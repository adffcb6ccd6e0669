"""Carrying out a plan: one piece's program, the passes, and the differentiable function."""
