"""The exception for invalid input, and helpers that raise it."""

from collections.abc import Iterator
from contextlib import contextmanager


class BadInput(Exception):
    """Invalid input that the user must correct. It is reported without a traceback."""


@contextmanager
def prefix_errors(prefix: object) -> Iterator[None]:
    """Prepend `prefix` to the message of a BadInput raised in the block."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{prefix}: {error}") from None


def validate_utf8(text: str) -> None:
    """Raise BadInput if the file name `text` has surrogate escapes, which tables cannot store."""
    try:
        text.encode()
    except UnicodeEncodeError:
        escaped = text.encode(errors="surrogateescape").decode(errors="backslashreplace")
        raise BadInput(f"{escaped}: the name is not UTF-8; rename it") from None
