"""Models and optimizers of Flax NNX, Equinox and Flax's `TrainState`, as trees of arrays."""
