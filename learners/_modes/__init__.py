"""The ways in which a step takes its gradient: of one batch, or of a whole window."""
