"""Model files and checkpoints on disk."""
