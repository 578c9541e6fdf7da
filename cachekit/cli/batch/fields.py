"""From a record's values to the checked fields of a request."""

import re
from contextlib import suppress
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from cachekit.cli.batch.records import parse_json, within_limits
from cachekit.cli.batch.template import Template, plain_name
from cachekit.errors import CacheError, whole_number
from cachekit.plan.options import CACHE_OPTIONS, GENERATION_OPTIONS

COPIED = ("id", "metadata")  # to the result
OPTIONS = GENERATION_OPTIONS - CACHE_OPTIONS
_MOST_SAMPLES = 1024
_ALIASES = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens", "stop": "stop_strings"}
_SETTINGS = frozenset({"raw", "seed", "logprobs", "n", "system", "tools", "logit_bias", *OPTIONS, *_ALIASES})
_KNOWN = _SETTINGS | {"prompt", "messages", *COPIED}
_TEXT = ("prompt", "system", "stop_strings", *COPIED)
_WHOLE = ("seed", "logprobs", "top_k", "_beams", "_tokens", "_length", "_size", "_token_id")  # how such names end
# What other programs call our options.
_ELSEWHERE = {
    "temp": "temperature",
    "system_prompt": "system",
    "system_message": "system",
    "stop_sequence": "stop",
    "stop_sequences": "stop",
    "max_output_tokens": "max_tokens",
}
_WORDS = ("draw", "speed", "tool", "top")  # close to an option's name, and yet no misspelling
# OpenAI's options that we lack, each with the value at which it does nothing.
_LACKING = {"frequency_penalty": 0, "presence_penalty": 0, "response_format": {"type": "text"}, "tool_choice": "auto"}


def fields_of(values: dict[str, Any], template: Template | None = None, has_extras: bool = True) -> dict[str, Any]:
    """A value that is no field goes to the metadata, if the record `has_extras`."""
    fields, extras = dict[str, Any](), dict[str, Any]()
    for given, value in values.items():
        name = plain_name(given)
        # A table that is saved as JSON has null in each empty cell.
        if value is None or (template and name in template.columns and name != "id"):
            continue
        if name in _KNOWN and not (template and name in ("prompt", "messages")):
            if (name := _ALIASES.get(name, name)) in fields:
                raise CacheError(f"It gives {name} twice, under two names. Keep one.")
            if (value != "" or name in ("prompt", *COPIED)) and (name, value) != ("stop_strings", []):
                fields[name] = _typed(name, value)
        elif name in _LACKING:
            if value != "" and _typed(name, value) != _LACKING[name]:
                raise CacheError(f"cachekit has no {name}. Drop it.")
        else:
            _check_extra(given, has_extras)
            extras[given] = value
    if (bias := fields.pop("logit_bias", None)) not in (None, {}):
        if not (isinstance(bias, dict) and all(map(str.isdecimal, bias))) or "sequence_bias" in fields:
            raise CacheError(
                'logit_bias has a number for each token\'s id, as in {"5": 2}, and no sequence_bias beside it.'
            )
        fields["sequence_bias"] = _typed("sequence_bias", [[[int(token)], by] for token, by in bias.items()])
    if template:
        fields["prompt"] = within_limits(template.filled({plain_name(name): own for name, own in values.items()}))
    if extras:
        own = fields.get("metadata", {})
        fields["metadata"] = (
            own if isinstance(own, dict) and own.keys().isdisjoint(extras) else {"metadata": own}
        ) | extras
    return _checked(fields)


@lru_cache(maxsize=1024)
def _check_extra(given: str, is_allowed: bool) -> None:
    if (name := plain_name(given)) in CACHE_OPTIONS:
        raise CacheError(f"{name} is the same for all lines. Set the cache on the command line.")
    close = (
        get_close_matches(name, sorted(_SETTINGS), 1, 0.82 if is_allowed else 0.6)
        if len(name) < 50 and name not in _WORDS
        else []
    )
    if meant := _ELSEWHERE.get(name) or next(iter(close), None):
        own = " If it is data of your own, rename it." * is_allowed
        raise CacheError(f"Unknown option {given!r}. Did you mean {meant!r}?{own}")
    if not is_allowed:
        raise CacheError(f"cachekit has no {given}. Drop it.")


def _checked(fields: dict[str, Any]) -> dict[str, Any]:
    if ("prompt" in fields) == ("messages" in fields):
        raise CacheError('It must have either "prompt" or "messages". To use other columns, pass --template.')
    if "prompt" in fields and not (isinstance(fields["prompt"], str) and fields["prompt"]):
        raise CacheError('"prompt" must be some text. Give each its own line, and put a conversation under "messages".')
    if "messages" in fields:
        fields["messages"] = _checked_messages(fields["messages"])
    if not isinstance(fields.get("system", ""), str):
        raise CacheError('"system" must be some text.')
    if "system" in fields and "messages" in fields and fields["messages"][0]["role"] == "system":
        raise CacheError('It has a system message in "system" and in "messages". Keep one.')
    if not (isinstance(tools := fields.get("tools", []), list) and all(isinstance(own, dict) for own in tools)):
        raise CacheError('"tools" must be a list of JSON schemas, such as [{"type": "function", "function": ...}].')
    if not isinstance(raw := fields.get("raw", False), bool) or (raw and "messages" in fields):
        raise CacheError('"raw" is true or false, and goes with "prompt".')
    if whole_number("seed", fields.get("seed", 0), 0) >= 2**63:
        raise CacheError("seed must be less than 2**63.")
    if whole_number("n", fields.get("n", 1)) > _MOST_SAMPLES:
        raise CacheError(f"n is more than {_MOST_SAMPLES:,}, which is the limit. Repeat the line.")
    if fields.get("num_return_sequences", 1) != 1:
        raise CacheError('For several replies, write "n" in place of "num_return_sequences".')
    return fields


def _typed(name: str, value: Any) -> Any:
    """Tables have only text. JSON has one kind of number, and writers differ on 2 and 2.0. transformers does not."""
    if name in _TEXT:
        if name == "stop_strings" and isinstance(value, str) and value.startswith('["'):
            return _from_text(name, value)
        return str(value) if name not in COPIED and type(value) in (int, float) else value
    value = _from_text(name, value) if isinstance(value, str) else value
    if name == "sequence_bias" and isinstance(value, list):
        return [
            [own[0], _typed("_penalty", own[1])] if isinstance(own, list) and len(own) == 2 else own for own in value
        ]
    if name.endswith("_penalty") and type(value) is int:
        return float(value)
    return int(value) if _is_whole(name) and isinstance(value, float) and value.is_integer() else value


def _is_whole(name: str) -> bool:
    return name == "n" or name.endswith(_WHOLE)


def _from_text(name: str, text: str) -> Any:
    """The text itself if it spells nothing else, for whoever checks that option to refuse."""
    if (text := text.strip()).casefold() in ("true", "false"):
        return text.casefold() == "true"
    if _is_whole(name) and re.fullmatch(r"\d{1,3}[.,]\d{3}", text):
        raise CacheError(f"{name} is {text}, which may or may not be thousands. Write only its digits.")
    if re.fullmatch(r"[+-]?\d*[.,]?\d+([eE][+-]?\d+)?", text) and len(text) < 40:
        return int(text) if text.lstrip("+-").isdecimal() else float(text.replace(",", "."))
    with suppress(CacheError):
        return within_limits(parse_json(text))
    return text


def _checked_messages(messages: Any) -> list[dict[str, Any]]:
    if not (isinstance(messages, list) and messages and all(isinstance(turn, dict) for turn in messages)):
        raise CacheError('"messages" must be a list such as [{"role": "user", "content": "..."}].')
    messages = list(map(_with_plain_content, messages))
    for place, turn in enumerate(messages, 1):
        has_content = isinstance(turn.get("content"), str) or (turn.get("tool_calls") and not turn.get("content"))
        if not (isinstance(turn.get("role"), str) and has_content):
            raise CacheError(f'Message {place} must have a "role" and a "content", both of them text.')
        if not re.fullmatch("[a-z_]+", turn["role"]):  # most templates would print it as it is
            raise CacheError(f'Message {place} has the role {turn["role"]!r}. Write "system", "user" or "assistant".')
    return messages


def _with_plain_content(turn: dict[str, Any]) -> dict[str, Any]:
    """Some templates would print a list of parts as Python does."""
    if not (isinstance(parts := turn.get("content"), list) and parts):
        return turn
    is_text = all(isinstance(own, dict) and own.get("type") == "text" and type(own.get("text")) is str for own in parts)
    return turn | {"content": "".join(own["text"] for own in parts)} if is_text else turn
