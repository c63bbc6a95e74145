"""The one exception that stands for a mistake the user can fix."""


class SlicewiseError(Exception):
    """Bad input or settings. The command line prints the message, with no traceback."""
