"""Continues prompts with a language model."""
