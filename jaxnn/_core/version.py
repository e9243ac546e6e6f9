"""The version of jaxnn. Checkpoints record the version, so every release must increase it."""

__version__ = "0.2.0"
