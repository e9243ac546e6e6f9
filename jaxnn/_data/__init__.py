"""Data sets: the door through which they come, their batches, splits and scaling."""
