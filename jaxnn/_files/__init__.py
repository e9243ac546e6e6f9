"""Reads and writes model files and training checkpoints."""
