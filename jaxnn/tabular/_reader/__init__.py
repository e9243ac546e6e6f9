"""Reads delimited text files into arrays."""
