"""`evaluate`, `evaluate_batches` and `predict`."""
