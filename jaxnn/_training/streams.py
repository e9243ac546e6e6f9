"""The streams of random numbers that training draws from the user's key.

Each is folded into the key. They lie far above the small numbers that `Sequential.init` folds in.
"""

STEP, SHUFFLE, INIT, REPEAT, AUGMENT, VALIDATION, FOLD = range(2**30, 2**30 + 7)
