"""Takes rows through a model. `plan.py` chooses the route, and `pieces.py` is the one loop."""
