"""From a line to its requests, and from those to a result."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from math import inf
from typing import Any, NamedTuple

import torch
import xxhash

from cachekit.batching.batcher import Batcher, Request
from cachekit.cli.batch import openai
from cachekit.cli.batch.beams import Beam, search_beams
from cachekit.cli.batch.fields import COPIED
from cachekit.cli.batch.lines import Line
from cachekit.cli.batch.resume import key_of, question_of
from cachekit.cli.options import Replies, with_sampling
from cachekit.errors import CacheError, whole_number
from cachekit.model.description import config_facts
from cachekit.model.digests import checkpoint_digest


@dataclass(frozen=True)
class Defaults:
    """For lines that do not say otherwise. Results' keys are made of these, so a new field would make them stale."""

    max_new_tokens: int
    raw: bool
    replies: Replies


class Asked(NamedTuple):
    """A line on its way, with a request for each reply."""

    line: Line
    ids: list[int]
    requests: list[Request] | list[Beam]

    @property
    def has_ended(self) -> bool:
        return all(request.finish_reason for request in self.requests)


class Requests:
    def __init__(
        self, model: Any, tokenizer: Any, defaults: Defaults, cache: dict[str, Any], reading: list[Any], **options: Any
    ) -> None:
        """`reading` are the options that have gone into the lines' fields."""
        if defaults.replies.system is not None and not tokenizer.chat_template:
            raise CacheError("This model has no chat template, so it takes no --system message.")
        self.model, self.tokenizer, self.defaults = model, tokenizer, defaults
        self._shared: dict[str, Any] = {"max_new_tokens": defaults.max_new_tokens, "tokenizer": tokenizer, **cache}
        self._of_the_patch = {name: options[name] for name in ("compile", "prefix_cache")}
        self.batcher = Batcher(model, num_beams=1, num_return_sequences=1, **self._shared, **options)
        facts = [
            checkpoint_digest(model),
            config_facts(model.config),
            model.generation_config.to_diff_dict() | {"transformers_version": None},
            [tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.get_vocab()],
            [cache["cache_implementation"] == "quantized", cache["cache_config"], asdict(defaults)],
        ]
        self.settings = xxhash.xxh3_128_hexdigest(json.dumps(facts, sort_keys=True, default=repr).encode())
        self.label = xxhash.xxh3_64_hexdigest(json.dumps([self.settings, *reading]).encode())

    def add(self, line: Line) -> Asked:
        """A line with beams is answered at once, as the batcher has none."""
        ids, options, count = self._ids(line.fields), self._options(line), line.fields.get("n", 1)
        logprobs = line.fields.get("logprobs")
        logprobs = {True: 0, False: None}[logprobs] if isinstance(logprobs, bool) else logprobs
        if (beams := self._beams(line)) > 1:
            if logprobs is not None or count > beams:
                raise CacheError(
                    f"Its {beams} beams give no logprobs, and at most {beams} replies. Set num_beams to 1."
                )
            options = self._shared | options | {"num_beams": beams, "num_return_sequences": count}
            return Asked(line, ids, search_beams(self.model, ids, self._seed(line, 0), self._of_the_patch, options))
        jobs = []
        for seed in (self._seed(line, sample) for sample in range(count)):
            generator = None if seed is None else torch.Generator(self.model.device).manual_seed(seed)
            jobs.append(self.batcher.job(ids, generator=generator, logprobs=logprobs, **options))
        return Asked(line, ids, list(map(self.batcher.submit, jobs)))

    def _beams(self, line: Line) -> int:
        return whole_number("num_beams", line.fields.get("num_beams", self.model.generation_config.num_beams or 1))

    def _seed(self, line: Line, sample: int) -> int | None:
        """It does not depend on where the line stands, so a run that resumes draws what a whole one does."""
        if (seed := line.fields.get("seed")) is None and self.defaults.replies.seed is not None:
            seed = xxhash.xxh3_64_intdigest(f"{question_of(line)} {line.copy}".encode(), self.defaults.replies.seed)
        return xxhash.xxh3_64_intdigest(str(sample).encode(), seed) if sample and seed is not None else seed

    def _ids(self, fields: dict[str, Any]) -> list[int]:
        has_template = bool(self.tokenizer.chat_template)
        if fields.get("raw", self.defaults.raw) or not has_template or ("messages" in fields and self.defaults.raw):
            for name in (name for name in ("messages", "system", "tools") if fields.get(name)):
                cause = "A raw prompt has no chat template" if has_template else "This model has no chat template"
                raise CacheError(f'{cause}, and "{name}" needs one. Give only a "prompt".')
            return self.tokenizer(fields["prompt"])["input_ids"]
        turns = fields.get("messages") or [{"role": "user", "content": fields["prompt"]}]
        if (system := fields.get("system", self.defaults.replies.system)) is not None and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": system}, *turns]
        ids = self._chat_ids(turns, fields.get("tools") or None)
        if fields.get("tools") and ids == self._chat_ids(turns, None):
            raise CacheError("This model's chat template has no place for tools. Describe them in the system message.")
        return ids

    def _chat_ids(self, turns: list[Any], tools: Any) -> list[int]:
        options = {"tools": tools, "add_generation_prompt": True, "return_dict": True}
        return self.tokenizer.apply_chat_template(turns, **options)["input_ids"]

    def _options(self, line: Line) -> dict[str, Any]:
        own = line.options
        if type(temperature := own.get("temperature", 1)) not in (int, float) or not 0 <= temperature < inf:
            raise CacheError(f"temperature must be a number of at least 0, not {temperature!r}.")
        if own.get("do_sample") and temperature == 0:
            raise CacheError("A temperature of 0 is greedy, so it cannot go with do_sample. Drop one.")
        options = with_sampling(self.defaults.replies.options() | own)
        return {"do_sample": True} | options if line.fields.get("n", 1) > 1 and self._beams(line) == 1 else options

    def result(self, asked: Asked) -> dict[str, Any]:
        fields, key = (line := asked.line).fields, key_of(self.settings, asked.line)
        replies = [self._reply(asked, request) for request in asked.requests]
        if "url" in fields:
            stops, model = self._options(line).get("stop_strings"), self.model.name_or_path
            found = openai.response(fields, replies, stops, f"{key}_{line.copy}", model, self.tokenizer)
        else:
            found = {name: fields[name] for name in COPIED if name in fields} | replies[0]
            found |= {"choices": replies} if len(replies) > 1 else {}
        return {"line": line.number, **found, "key": key, "copy": line.copy, "settings": self.label}

    def _reply(self, asked: Asked, request: Request | Beam) -> dict[str, Any]:
        reply = {
            "text": self.tokenizer.decode(request.tokens, skip_special_tokens=True),
            "finish_reason": request.finish_reason,
            "prompt_tokens": len(asked.ids),
            "tokens": request.tokens,
        }
        if isinstance(request, Request) and request.logprobs is not None:
            reply |= {"logprobs": request.logprobs, "top_logprobs": request.top_logprobs}
        if (tools := asked.line.fields.get("tools")) and getattr(self.tokenizer, "response_template", None):
            with suppress(ValueError):  # a call that is cut off or malformed stays text
                message = self.tokenizer.parse_response(request.tokens, prefix=asked.ids, tools=tools)
                reply |= {name: message.get(name) or None for name in ("content", "tool_calls")}
        return reply
