"""Training. To read it, follow `fit.py`, `driver.py`, `loop.py` and `step.py`, in that order."""
