"""Constants that are folded into the user's key, to derive an independent key for each purpose.

They are far above the small layer indices that `Sequential.init` folds in, so that the same key can
be used for initialization and training.
"""

STEP, SHUFFLE, INIT, REPEAT, AUGMENT, VALIDATION, FOLD = range(2**30, 2**30 + 7)
