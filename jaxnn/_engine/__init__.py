"""Runs a model on a batch of data, for both evaluation and training.

`planner.py` makes the execution choices for a call, such as how many rows (examples) to process
at once, and records them in a `Plan`. The other modules carry out that plan.
"""
