"""The `Layer` base class, and the code that runs a layer and its sublayers ("parts").

The modules depend on each other in this order, which avoids an import cycle:

1. `context.py` defines the `Context` that a layer's `forward` receives.
2. `protocol.py` lists, as `LayerLike`, the methods that the modules in 3 need from a layer.
3. `structure.py`, `call.py`, `apply.py` and `advancing.py` inspect and run any `LayerLike`.
   `advancing.py` runs it a few time steps at a time, as in text generation.
4. `layer.py` defines `Layer`, which implements that protocol and calls the modules above.
"""
