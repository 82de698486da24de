"""The error for a mistake of the user's."""


class UserError(ValueError):
    """A mistake that the user can fix. The message names the cause and the fix; commands print it alone."""
