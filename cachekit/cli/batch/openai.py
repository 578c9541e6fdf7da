"""OpenAI's batch format: its requests, and the responses to them."""

import json
import time
from contextlib import suppress
from typing import Any

from cachekit.cli.batch.fields import fields_of
from cachekit.cli.batch.records import parse_json
from cachekit.errors import CacheError

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# These say how the service is to run or keep a request, and change no reply. The model is the command's.
_FOR_THE_SERVICE = {"model", "user", "store", "stream", "service_tier", "prompt_cache_key", "safety_identifier"}


def is_request(values: dict[str, Any]) -> bool:
    return isinstance(values.get("body"), dict) and not values.keys() & {"prompt", "messages"}


def fields(values: dict[str, Any]) -> dict[str, Any]:
    """With the "url", which asks for a response in this format."""
    body = {name: own for name, own in values["body"].items() if own is not None and name not in _FOR_THE_SERVICE}
    url = "/v1/" + str(values.get("url") or CHAT).removeprefix("/").removeprefix("v1/")
    if url not in (CHAT, COMPLETIONS):
        raise CacheError(f"Its url is {values['url']!r}. cachekit answers {CHAT} and {COMPLETIONS}.")
    if ("messages" if url == CHAT else "prompt") not in body:
        raise CacheError(f'The body for {CHAT} has "messages", and that for {COMPLETIONS} a "prompt".')
    if "top_logprobs" in body:
        body["logprobs"] = body.pop("top_logprobs")
    found = fields_of(body | {"id": values.get("custom_id"), "raw": url == COMPLETIONS or None}, has_extras=False)
    return found | {"url": url} | ({"messages": list(map(_for_a_template, found["messages"]))} if url == CHAT else {})


def _for_a_template(turn: dict[str, Any]) -> dict[str, Any]:
    """Chat templates know no developer, and take a call's arguments as an object."""
    for call in turn["tool_calls"] if isinstance(turn.get("tool_calls"), list) else ():
        with suppress(CacheError, KeyError, TypeError):
            call["function"]["arguments"] = parse_json(call["function"]["arguments"])
    return turn | {"role": "system"} if turn["role"] == "developer" else turn


def response(
    fields: dict[str, Any], replies: list[dict[str, Any]], stops: Any, name: str, model: str, tokenizer: Any
) -> dict[str, Any]:
    """`replies` are in our own form, and may end in one of the `stops`. `name` tells this response from others."""
    is_chat, prompt, new = fields["url"] == CHAT, replies[0]["prompt_tokens"], sum(len(r["tokens"]) for r in replies)
    choices = []
    for index, reply in enumerate(replies):
        text = _before_a_stop(reply["text"], stops)
        choice = {"message": _message(text, reply, f"{name}_{index}")} if is_chat else {"text": text}
        logprobs = (_chat_logprobs if is_chat else _text_logprobs)(reply, tokenizer) if "logprobs" in reply else None
        reason = "tool_calls" if is_chat and reply.get("tool_calls") else reply["finish_reason"]
        choices.append({"index": index, **choice, "logprobs": logprobs, "finish_reason": reason})
    body = {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{name}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(time.time()),
        "model": model,
        "choices": choices,
        "usage": {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new},
    }
    found = {"status_code": 200, "request_id": name, "body": body}
    copied = {"metadata": fields["metadata"]} if "metadata" in fields else {}
    return {"id": f"batch_req_{name}", "custom_id": fields.get("id"), "response": found, "error": None, **copied}


def _before_a_stop(text: str, stops: Any) -> str:
    stops = [stops] if isinstance(stops, str) else stops or []
    return text[: min((text.index(own) for own in stops if own in text), default=len(text))]


def _message(text: str, reply: dict[str, Any], name: str) -> dict[str, Any]:
    if not reply.get("tool_calls"):
        return {"role": "assistant", "content": text}
    calls = []
    for place, call in enumerate(reply["tool_calls"]):
        own = call.get("function", call)
        function = {"name": own.get("name"), "arguments": json.dumps(own.get("arguments", {}), ensure_ascii=False)}
        calls.append({"id": f"call_{name}_{place}", "type": "function", "function": function})
    return {"role": "assistant", "content": reply["content"], "tool_calls": calls}


def _chat_logprobs(reply: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        text = tokenizer.decode([token])
        return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}

    steps = zip(reply["tokens"], reply["logprobs"], reply["top_logprobs"], strict=True)
    return {"content": [entry(token, own) | {"top_logprobs": [entry(*p) for p in top]} for token, own, top in steps]}


def _text_logprobs(reply: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    return {
        "tokens": [tokenizer.decode([token]) for token in reply["tokens"]],
        "token_logprobs": reply["logprobs"],
        "top_logprobs": [{tokenizer.decode([token]): own for token, own in top} for top in reply["top_logprobs"]],
    }
