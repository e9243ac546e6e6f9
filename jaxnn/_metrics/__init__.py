"""Metrics: their definitions as sums, and the functions that compute one at a time."""
