"""Runs users' code outside a debugger: its errors, its breakpoints and the caches that hold it."""

import functools
import io
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from types import FrameType
from typing import Any, cast

from ...search_spaces.errors import BadInput

_FRAMEWORK_PACKAGES = frozenset({__name__.partition(".")[0], "torch", *sys.stdlib_module_names})
_cached_functions: list[Any] = []


def cache_user_code[FunctionT: Callable[..., Any]](function: FunctionT) -> FunctionT:
    """Apply `functools.cache` to a function whose result an edit to users' code invalidates."""
    _cached_functions.append(cached := functools.cache(function))
    return cast(FunctionT, cached)


def clear_user_code_caches() -> None:
    for function in _cached_functions:
        function.cache_clear()


def is_user_frame(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _FRAMEWORK_PACKAGES


def format_user_traceback(error: BaseException) -> str:
    """Return the traceback of `error`, without the frames of avsweep, torch and Python."""
    details = traceback.TracebackException.from_exception(error)
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    details.stack[:] = [
        summary
        for summary, frame in zip(details.stack, frames, strict=False)
        if is_user_frame(frame)
    ]
    return "".join(details.format(chain=False)).rstrip()


@contextmanager
def report_user_errors(description: str) -> Iterator[None]:
    """Raise BadInput with `description` and the user's frames for an error in the block."""
    try:
        yield
    except BadInput:
        raise
    except (Exception, SystemExit) as error:  # a script may parse arguments when it is imported
        text = format_user_traceback(error)
        separator = "\n" if "\n" in text else " "
        raise BadInput(f"{description}:{separator}{text}") from None


@contextmanager
def silence_user_code() -> Iterator[None]:
    """Discard the prints and warnings of an auxiliary pass, since training reports the same."""
    with (
        redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
        skip_breakpoints(),
    ):
        yield


@contextmanager
def skip_breakpoints() -> Iterator[None]:
    """Replace `breakpoint()` and `pdb.set_trace()` by a warning."""
    import pdb

    def warn_of_breakpoint(*_: Any, **__: Any) -> None:
        warnings.warn("a breakpoint is skipped; `avsweep debug` stops at it", stacklevel=2)

    originals = sys.breakpointhook, pdb.set_trace
    sys.breakpointhook = pdb.set_trace = warn_of_breakpoint
    try:
        yield
    finally:
        sys.breakpointhook, pdb.set_trace = originals
