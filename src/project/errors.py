"""The error for a mistake of the user's."""


class UserError(ValueError):
    """A mistake that the user can fix. The message names the cause and the fix; commands print it alone."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch has an error class for this on a GPU, and only a message on the CPU."""
    messages = ("out of memory", "can't allocate memory")
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(m in str(error) for m in messages)
    )
