"""The entry points for optax users. Each is a short adapter over the accumulator."""
