"""Training: `fit`, `fit_batches`, `sweep` and `train_step`.

Start reading at `fit.py`, and continue with `driver.py`, `loop.py` and `step.py`.
"""
