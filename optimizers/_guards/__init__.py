"""The guards, which watch gradient norms and may reject a sub-batch or a window."""
