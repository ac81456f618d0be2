"""What the launcher says of the things that it does for a program."""

import functools
import sys

from stageline.ir.errors import printable


@functools.cache
def note_once(text: str) -> None:
    """It is no warning, which a program's tests may have turned into an error."""
    print(f"note: {printable(text)}", file=sys.stderr)
