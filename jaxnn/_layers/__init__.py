"""Layers: pure functions, and the immutable descriptions that call them."""
