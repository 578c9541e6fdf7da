"""`--template`: a prompt with places for a record's values."""

import json
import re
import warnings
from typing import Any

from cachekit.errors import CacheError

_NAME = r"""(?! *')[^{}"\n]+"""  # braces around quotes are JSON, which prompts often show
_PLACE = re.compile(rf"\{{\{{({_NAME})\}}\}}|\{{({_NAME})\}}")  # double braces stand for single ones


def plain_name(name: str) -> str:
    """So that "Max tokens" is `max_tokens`."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


class Template:
    def __init__(self, text: str) -> None:
        self.text = text
        self.columns = {plain_name(name): name for _, name in _PLACE.findall(text) if name}
        if not self.columns:
            raise CacheError("--template names no column. Write each in single braces, as in 'Translate: {text}'.")

    def filled(self, values: dict[str, Any]) -> str:
        """`values` are by their plain names."""
        for name in (own for plain, own in self.columns.items() if plain not in values):
            has = ", ".join(f"{{{own}}}" for own in values)[:200]
            raise CacheError(f"It has no {name!r} for --template, only {has}. For plain braces, write {{{{{name}}}}}.")
        for name in (own for plain, own in self.columns.items() if values[plain] is None):
            warnings.warn(f"Some lines have nothing for {{{name}}}, so their prompts have a gap there.", stacklevel=1)
        return _PLACE.sub(lambda at: _as_text(values[plain_name(at[2])]) if at[2] else f"{{{at[1]}}}", self.text)


def _as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
