"""The public functions for inference: `evaluate`, `evaluate_batches` and `predict`."""
