"""`cachekit generate` and `cachekit chat`: one turn, or many."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from transformers import TextStreamer

from cachekit.api.decode import decode
from cachekit.api.prefill import run_prefill
from cachekit.api.state import DecodeState, load
from cachekit.cli.loading import load_model
from cachekit.cli.settings import COMPILE, CacheSettings, Reply, Source, sampling_at
from cachekit.errors import CacheError
from cachekit.formatting import format_bytes

_LONG_PREFILL = 1024


class Conversation:
    def __init__(self, source: Source, cache: CacheSettings, reply: Reply) -> None:
        if reply.resume and cache.given:
            raise CacheError("A resumed state keeps the cache that it was saved with. Drop the cache options.")
        self.cache, self.reply = cache, reply
        self.model, self.tokenizer = load_model(source)
        self.state = load(reply.resume, self.model) if reply.resume else None
        self.messages: list[dict[str, str]] | None = None  # None for plain text
        if self.state is not None:
            if self.state.tokens.shape[0] != 1:
                raise CacheError(f"{reply.resume} holds a batch. Save one row of it, with state.select([0]).")
            self.messages = None if reply.raw else self.state.live.messages
        elif self.tokenizer.chat_template and not reply.raw:
            self.messages = [] if reply.system is None else [{"role": "system", "content": reply.system}]
        elif reply.system is not None:
            raise CacheError(f"{source.name} has no chat template, so it takes no --system message.")
        self.generator = None if reply.seed is None else torch.Generator(self.model.device).manual_seed(reply.seed)

    def chat(self) -> None:
        if self.messages is None:
            cause = f"{self.reply.resume} is not a saved chat" if self.state else "This model has no chat template"
            raise CacheError(f"{cause}. Use cachekit generate to continue plain text.")
        while True:
            if sys.stdin.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            if not (line := sys.stdin.readline()):
                return
            if line.strip():
                self.answer(line.rstrip("\r\n"))

    def answer(self, text: str) -> None:
        started = time.perf_counter()
        ids = self._encode(text)
        state, reused = self._prefill(ids)
        first = time.perf_counter()
        streamer = None if self.reply.as_json else TextStreamer(self.tokenizer, skip_special_tokens=True)
        tokens = []
        for token in decode(state, tokenizer=self.tokenizer, generator=self.generator, **self._sampling()):
            tokens.append(int(token))
            if streamer is not None:
                streamer.put(token.cpu())
        # The first token comes from the prefill's logits, so it takes no step.
        rate = (len(tokens) - 1) / (time.perf_counter() - first) if len(tokens) > 1 else None
        answer = self.tokenizer.decode(tokens, skip_special_tokens=True)
        if self.messages is not None:
            self.messages += [{"role": "user", "content": text}, {"role": "assistant", "content": answer}]
        self.state, state.live.messages = state, self.messages
        report = {
            "text": answer,
            "tokens": tokens,
            "finished": bool(state.finished),
            "prompt_tokens": len(ids),
            "reused_tokens": reused,
            "prefill_seconds": first - started,
            "tokens_per_second": rate,
            "cache_bytes": state.live.cache.nbytes,
        }
        if streamer is None:
            print(json.dumps(report), flush=True)
        else:
            streamer.end()
        print(_summary(report), file=sys.stderr)
        if self.reply.save:
            state.save(self.reply.save)

    def _encode(self, text: str) -> list[int]:
        if self.messages is not None:
            turns = [*self.messages, {"role": "user", "content": text}]
            return self.tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)["input_ids"]
        earlier = [] if self.state is None else self.state.live.last.prompt.real(0).tolist()
        return earlier + self.tokenizer(text, add_special_tokens=not earlier)["input_ids"]

    def _prefill(self, ids: list[int]) -> tuple[DecodeState, int]:
        cache = None if self.state is None else self.state.cache
        options = {"max_new_tokens": self.reply.max_new_tokens, **({} if self.state else self.cache.overrides())}
        compile = COMPILE[self.reply.compile]
        with _progress(len(ids), len(ids) - (self.state.length if self.state else 0)) as progress:
            return run_prefill(self.model, [ids], None, cache, None, compile, options, progress=progress)

    def _sampling(self) -> dict[str, Any]:
        return {"num_beams": 1, "num_return_sequences": 1, **sampling_at(self.reply.temperature)}


@contextmanager
def _progress(total: int, new: int) -> Iterator[Callable[[int], None] | None]:
    if new < _LONG_PREFILL:
        yield None
    elif not sys.stderr.isatty():
        yield lambda done: print(f"prefill {done}/{total} tokens", file=sys.stderr)
    else:
        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(f"Prefill of {total:,} tokens", total=total)
            yield lambda done: bar.update(task, completed=done)


def _summary(report: dict[str, Any]) -> str:
    reused = f" ({report['reused_tokens']} reused)" if report["reused_tokens"] else ""
    rate = f" at {report['tokens_per_second']:.1f} tokens/s" if report["tokens_per_second"] else ""
    cut = "" if report["finished"] else ", stopped by --max-new-tokens"
    return (
        f"{report['prompt_tokens']} prompt tokens{reused} in {report['prefill_seconds']:.2f} s, "
        f"{len(report['tokens'])} new{rate}{cut}, cache {format_bytes(report['cache_bytes'])}"
    )
