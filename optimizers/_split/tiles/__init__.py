"""Running a loss's head, from its logits to the sums that end them, in tiles of tokens."""
