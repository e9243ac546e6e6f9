"""Data sets: their checks, their batches, splits and scaling."""
