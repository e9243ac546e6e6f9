"""Takes rows through a model. `planner.py` chooses how, and the other files follow its `Plan`."""
