"""Basic utilities for the rest of jaxnn: types, checks, `Padded`, sums and jaxpr analysis."""
