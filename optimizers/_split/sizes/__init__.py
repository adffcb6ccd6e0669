"""The loss at other numbers of rows: dropping, the rows' order, and whether it is one mean."""
