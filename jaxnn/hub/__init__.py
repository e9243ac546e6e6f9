"""Loads pretrained models from the Hugging Face hub, and saves them in their original formats.

Start with `hub.load`. This package needs the optional dependencies in `pure-jaxnn[hub]`, but
neither PyTorch nor transformers. It never runs code from a model's repository.

To add an architecture, see `hub.Family` and `hub.layers`.
"""

from jaxnn.hub import family as family
from jaxnn.hub import layers as layers
from jaxnn.hub._adapter_loading import load_adapter
from jaxnn.hub._adapter_saving import save_adapter
from jaxnn.hub._add_tokens import add_tokens
from jaxnn.hub._init import init
from jaxnn.hub._loading import load
from jaxnn.hub._pretrained import Pretrained
from jaxnn.hub._saving import save
from jaxnn.hub.family import Family, Stored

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
