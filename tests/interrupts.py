"""Ctrl-C at a chosen line of cachekit's own code."""

import linecache
import sys
from contextlib import contextmanager
from pathlib import Path

import cachekit

PACKAGE = str(Path(cachekit.__file__).parent)
# These put transformers' methods and thread-local settings back. An interrupt there would spoil later tests.
SPARED = ("patch.py", "hooks.py", "ops.py")


def at_line(count, action):
    """Run `action`, and interrupt it before the `count`th line. Returns the number of lines, if it ends."""
    left = count

    def on_line(frame, event, argument):
        nonlocal left
        # Python reports a `with` line again just before `__exit__`, where no real interrupt can land. Nor can
        # one on an `except` line, which would leave the thread handling that error for good.
        if event == "line" and not _opens_a_block(frame) and (left := left - 1) == 0:
            raise KeyboardInterrupt
        return on_line

    def on_call(frame, event, argument):
        file = frame.f_code.co_filename
        return on_line if file.startswith(PACKAGE) and not file.endswith(SPARED) else None

    before = sys.gettrace()
    sys.settrace(on_call if count < sys.maxsize else before)
    try:
        action()
    finally:
        sys.settrace(before)
    return count - left


@contextmanager
def uninterrupted():
    """For a test's own use of cachekit's code in the middle of an `action`."""
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(tracer)


def _opens_a_block(frame):
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith(("with ", "except "))
