"""The refusal type, and the checks and wording that refusals share."""

import difflib
import operator
from collections.abc import Iterable
from typing import Any

# Far above what any model or call has. Beyond them, only counting would take minutes.
MOST_ROWS, MOST_LAYERS = 1 << 20, 2048


class CacheError(ValueError):
    """cachekit refused a call. The message names the cause and the way out, and nothing has changed."""


class Compressed(CacheError):
    """Something asked for one tensor of keys or values, and each head has kept its own number."""


class OtherWeights(CacheError):
    """A file was saved with other weights than the model's."""


class NotDirect(CacheError):
    """A step needs a mask or gathered keys, so a graph of it serves only a range of lengths."""


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int, or refuse it."""
    try:
        if not isinstance(value, bool) and (number := operator.index(value)) >= minimum:
            return number
    except TypeError:
        pass
    raise CacheError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def byte_count(name: str, value: Any, minimum: int = 0) -> int:
    """A whole number, which may be written as 2e9."""
    # A share of some memory is seldom whole. A small fraction is more likely meant as gigabytes.
    is_size = isinstance(value, float) and (value.is_integer() or 1024 < value < float("inf"))
    return whole_number(name, int(value) if is_size else value, minimum)


def check_rows(count: int) -> None:
    if count > MOST_ROWS:
        raise CacheError(f"This would make {count:,} rows, and the limit is {MOST_ROWS:,}. Ask for fewer at a time.")


def check_layers(count: Any) -> None:
    if isinstance(count, int) and count > MOST_LAYERS:
        raise CacheError(f"The config has {count:,} layers, and the limit is {MOST_LAYERS:,}. Check the config.")


def unknown_option(name: str, known: Iterable[str], hint: str) -> CacheError:
    close = difflib.get_close_matches(name, list(known), n=1)
    return CacheError(f"Unknown option {name!r}. " + (f"Did you mean {close[0]!r}?" if close else hint))


def one_line(error: Any) -> str:
    if hasattr(error, "format_message"):  # a usage error of the command line
        message = error.format_message()
    else:
        message = str(error) if isinstance(error, CacheError | ImportError) else f"{type(error).__name__}: {error}"
    return " ".join(message.split())


class Unrecordable(Exception):
    """A step does something that repeating its operators would leave out."""
