"""The version number. Checkpoints record it, so it must rise with each release."""

__version__ = "0.2.0"
