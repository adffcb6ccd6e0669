"""Functions that `row_wise` marks, where the rules alone would join their rows."""
