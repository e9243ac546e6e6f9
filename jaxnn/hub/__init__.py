"""Loads published models, and writes them back in the formats that they came in.

It needs the extra `hub`, and neither PyTorch nor transformers. No code from a repository is run.
"""

from jaxnn.hub._adapters import load_adapter, save_adapter
from jaxnn.hub._family import Family, Stored
from jaxnn.hub._fresh import add_tokens, init
from jaxnn.hub._loading import load
from jaxnn.hub._pretrained import Pretrained
from jaxnn.hub._saving import save

__all__ = [
    "Family",
    "Pretrained",
    "Stored",
    "add_tokens",
    "init",
    "load",
    "load_adapter",
    "save",
    "save_adapter",
]
