"""Devices, and every rule that depends on sizes or on the back end."""
