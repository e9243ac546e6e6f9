"""Losses, their weighted mean, and penalties."""
