"""Size rules for decoding: which lengths to compile for, and when to run a model in stages."""


def decodes_in_stages(num_params: int) -> bool:
    """Returns whether a CPU should run a model as several compiled calls instead of one.

    That compiles much faster (see `staging.py`). It is done if reading the params takes so long
    that the overhead of the extra calls from Python is negligible.
    """
    return num_params >= 2**22


def round_up_length(length: int) -> int:
    """Rounds up to one of 16, 24, 32, 48, 64, 96 and so on, so that few lengths are compiled."""
    multiple = max(8, 1 << max(0, (length - 1).bit_length() - 2))
    return max(16, length + -length % multiple)


def prompt_length(length: int, batch_size: int, num_params: int) -> int:
    """Returns the length to which prompts of `length` tokens are padded.

    A large model takes a second to compile for each new length. So its lengths are also multiples
    of the number of tokens that it processes in about a tenth of a second, up to 64.
    """
    multiple = 1
    if decodes_in_stages(num_params):
        multiple = min(64, 2**33 // (batch_size * num_params))
        multiple = 1 << max(0, multiple - 1).bit_length()  # Round up to a power of two.
    return round_up_length(length + -length % multiple)


def cache_length(length: int, batch_size: int, num_params: int) -> int:
    """Returns the number of time steps to allocate in the key-value cache, at least `length`.

    A large model gets at least 256 time steps over the whole batch, so that short texts need no
    compilation of their own. Reading that much cache takes far less time than reading the params.
    """
    if decodes_in_stages(num_params):
        length = max(length, 256 // batch_size)
    return round_up_length(length)
