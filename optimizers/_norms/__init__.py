"""Measuring a gradient, once."""
