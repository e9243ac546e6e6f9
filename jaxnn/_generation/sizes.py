"""Size rules for generating text: which lengths to compile for, and how to run a large model."""


def decodes_in_stages(num_params: int) -> bool:
    """Returns whether a CPU should run a model as several compiled calls instead of one.

    Such stages compile much faster (see `staging.py`). They are used for a large model: one whose
    params take so long to read from memory that the extra calls from Python are negligible.
    """
    return num_params >= 2**22


def round_up_length(length: int) -> int:
    """Rounds up to one of 16, 24, 32, 48, 64, 96 and so on, so that few lengths are compiled."""
    multiple = max(8, 1 << max(0, (length - 1).bit_length() - 2))
    return max(16, length + -length % multiple)


def prompt_length(length: int, batch_size: int, num_params: int) -> int:
    """Returns the length to which prompts of `length` tokens are padded.

    A large model takes a second to compile for each new length. So its lengths are first rounded
    up to a multiple of the tokens (at most 64) that it processes in about a tenth of a second.
    """
    multiple = 1
    if decodes_in_stages(num_params):
        # A token costs `num_params` multiply-adds, and 2**33 of those take that tenth of a second.
        multiple = min(64, 2**33 // (batch_size * num_params))
        multiple = 1 << max(0, multiple - 1).bit_length()  # Round up to a power of two.
    return round_up_length(length + -length % multiple)


def cache_length(length: int, batch_size: int, num_params: int) -> int:
    """Returns the number of time steps to allocate in the key-value cache, at least `length`.

    For a large model, `batch_size * length` is raised to about 256, so that all short texts share
    one compilation. Reading that much cache takes far less time than reading the params.
    """
    if decodes_in_stages(num_params):
        length = max(length, 256 // batch_size)
    return round_up_length(length)
