"""Validates data sets, cuts them into batches, splits them, and standardizes their features."""
