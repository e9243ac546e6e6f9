"""Runs a model piece by piece, and continues prompts with a language model."""
