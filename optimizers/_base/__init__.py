"""Trees, norms, placement, stage state and argument checks, which every other layer uses."""
