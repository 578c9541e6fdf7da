"""From a line to a request, and from that to a result."""

import json
from dataclasses import asdict, dataclass
from math import inf
from typing import Any

import torch
import xxhash

from cachekit.batching.batcher import Batcher, Request
from cachekit.cli.batch.lines import COPIED, Line
from cachekit.cli.options import Replies, with_sampling
from cachekit.errors import CacheError
from cachekit.model.description import config_facts
from cachekit.model.digests import checkpoint_digest


@dataclass(frozen=True)
class Defaults:
    """For lines that do not say otherwise."""

    max_new_tokens: int
    raw: bool
    replies: Replies


class Requests:
    def __init__(self, model: Any, tokenizer: Any, defaults: Defaults, cache: dict[str, Any], **options: Any) -> None:
        if defaults.replies.system is not None and not tokenizer.chat_template:
            raise CacheError("This model has no chat template, so it takes no --system message.")
        self.tokenizer, self.defaults, self.device = tokenizer, defaults, model.device
        one_row: dict[str, Any] = {"num_beams": 1, "num_return_sequences": 1, "max_new_tokens": defaults.max_new_tokens}
        self.batcher = Batcher(model, tokenizer=tokenizer, **one_row, **cache, **options)
        facts = [
            checkpoint_digest(model),
            config_facts(model.config),
            model.generation_config.to_diff_dict() | {"transformers_version": None},
            [tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.get_vocab()],
            [cache["cache_implementation"] == "quantized", cache["cache_config"], asdict(defaults)],
        ]
        self._settings = xxhash.xxh3_128_hexdigest(json.dumps(facts, sort_keys=True, default=repr).encode())

    def key(self, line: Line) -> str:
        """Stands for all that the line's result depends on."""
        return xxhash.xxh3_64_hexdigest(json.dumps([self._settings, line.fields], sort_keys=True).encode())

    def add(self, line: Line) -> Request:
        seed, logprobs = line.fields.get("seed"), line.fields.get("logprobs")
        if seed is None and self.defaults.replies.seed is not None:  # its own, so a run that resumes draws the same
            seed = xxhash.xxh3_64_intdigest(str(line.number).encode(), self.defaults.replies.seed)
        generator = None if seed is None else torch.Generator(self.device).manual_seed(seed)
        logprobs = {True: 0, False: None}[logprobs] if isinstance(logprobs, bool) else logprobs
        return self.batcher.add(self._ids(line.fields), generator=generator, logprobs=logprobs, **self._options(line))

    def _ids(self, fields: dict[str, Any]) -> list[int]:
        has_template, turns = bool(self.tokenizer.chat_template), fields.get("messages")
        if turns is None and (fields.get("raw", self.defaults.raw) or not has_template):
            return self.tokenizer(fields["prompt"])["input_ids"]
        if not has_template or (turns and self.defaults.raw):
            cause = "--raw turns the chat template off" if has_template else "This model has no chat template"
            raise CacheError(f'{cause}, and "messages" needs one. Give a "prompt".')
        turns = turns or [{"role": "user", "content": fields["prompt"]}]
        if self.defaults.replies.system is not None and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": self.defaults.replies.system}, *turns]
        return self.tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)["input_ids"]

    def _options(self, line: Line) -> dict[str, Any]:
        own = line.options
        if type(temperature := own.get("temperature", 1)) not in (int, float) or not 0 <= temperature < inf:
            raise CacheError(f"temperature must be a number of at least 0, not {temperature!r}.")
        if own.get("do_sample") and temperature == 0:
            raise CacheError("A temperature of 0 is greedy, so it cannot go with do_sample. Drop one.")
        return with_sampling(self.defaults.replies.options() | own)

    def result(self, line: Line, request: Request) -> dict[str, Any]:
        result = {"line": line.number, **{name: line.fields[name] for name in COPIED if name in line.fields}}
        result |= {
            "text": self.tokenizer.decode(request.tokens, skip_special_tokens=True),
            "finish_reason": request.finish_reason,
            "prompt_tokens": request.job.prompt_tokens,
            "tokens": request.tokens,
        }
        if request.logprobs is not None:
            result |= {"logprobs": request.logprobs, "top_logprobs": request.top_logprobs}
        return result | {"key": self.key(line)}
