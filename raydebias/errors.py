"""The two kinds of failure that reach users as one message, with no traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """The user's input is at fault. The command line exits with status 2."""


class RunError(RuntimeError):
    """Valid input could not be carried through. The command line exits with status 1."""


class LeaseLostError(RunError):
    """Another search has taken over a bucket's folder."""


class StoppedError(RunError):
    """Someone ran `raydebias stop`."""


def suggest(name: object, valid: Iterable[str]) -> str:
    """A sentence that points from a wrong name to the nearest valid one, or lists them all."""
    names = list(valid)
    nearest = difflib.get_close_matches(str(name).lower()[:100], names, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Valid: {', '.join(names)}." if names else "Nothing can be set here."
