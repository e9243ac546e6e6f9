"""What a layer is, and how one is run. Begin with `layer.py`, and then `call.py`."""
