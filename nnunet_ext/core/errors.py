from collections.abc import Iterable


class InputError(SystemExit, ValueError):
    """A mistake that the user can fix, described in one line.

    Left uncaught, it ends the program with that line and no traceback, under nnU-Net's commands too. Scripts
    catch it as a ValueError.
    """


def some(items: Iterable[object], shown: int = 5) -> str:
    """The first few, for a message."""
    listed = [str(item) for item in items]
    return ", ".join(listed[:shown]) + (f" and {len(listed) - shown} more" if len(listed) > shown else "")
