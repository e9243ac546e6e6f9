"""Immutable descriptions of networks. They hold no arrays."""
