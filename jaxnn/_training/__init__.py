"""Training: one pure step, one compiled loop over it, and `fit` and `sweep` on that loop."""
