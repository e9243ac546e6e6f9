"""The recipe for tables: an ensemble of small networks, chosen on out-of-fold predictions."""
