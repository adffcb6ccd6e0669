"""Finding out by experiment why a window differs from the big batch."""
