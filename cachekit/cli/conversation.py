"""`cachekit generate` and `cachekit chat`: one turn, or many."""

import json
import re
import sys
import time
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress
from transformers import TextStreamer

from cachekit.api.decode import decode
from cachekit.api.prefill import run_prefill
from cachekit.api.state import DecodeState, load
from cachekit.cli.loading import load_model
from cachekit.cli.options import COMPILE, STORE_BYTES, ChatOptions, Loading, with_sampling
from cachekit.engine.compression import why_not_compressed
from cachekit.engine.reread import Rereading
from cachekit.errors import CacheError, OtherWeights
from cachekit.formatting import format_bytes, printable
from cachekit.memory.allocation import device_memory
from cachekit.model.profile import Profile
from cachekit.plan.options import options_of
from cachekit.plan.plan import plan_cache
from cachekit.prompts.prompt import common_length
from cachekit.store.prefixes import prefixes_of

Messages = list[dict[str, str]]

_LONG_PREFILL = 1024
_WORTH_COMPRESSING = 512  # tokens of a chat
NOT_TEXT = "That has bytes which are not text, so it was not sent. Use UTF-8."


class _Streamer(TextStreamer):
    """A reply may repeat escape codes from a document, and the terminal must not obey them."""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(printable(text), stream_end)


class Conversation:
    def __init__(self, source: Loading, settings: ChatOptions, max_new_tokens: int, raw: bool) -> None:
        settings.replies.check_raw(raw)
        self.max_new_tokens = max_new_tokens
        self.settings, self.store = settings, prefixes_of(settings.folder.store(STORE_BYTES))
        self.model, self.tokenizer = load_model(source)
        resume, system, seed = settings.resume, settings.replies.system, settings.replies.seed
        self.state = _resumed(resume, self.model) if resume else None
        self.messages: Messages | None = None  # None for plain text
        if self.state is not None:
            if self.state.tokens.shape[0] != 1:
                raise CacheError(f"{resume} holds a batch. Save one row of it, with state.select([0]).")
            self.messages = None if raw else self.state.inner.messages
            self._store(self.state)
        elif self.tokenizer.chat_template and not raw:
            self.messages = [] if system is None else [{"role": "system", "content": system}]
        elif system is not None:
            raise CacheError(f"{source.name} has no chat template, so it takes no --system message.")
        self.generator = None if seed is None else torch.Generator(self.model.device).manual_seed(seed)
        if (beams := self.model.generation_config.num_beams or 1) > 1:
            message = f"The model asks for {beams} beams, and a reply that streams has one. cachekit batch uses all."
            warnings.warn(message, stacklevel=1)
        self.profile, self._warned = Profile(self.model), False
        self.memory = self._cache_options()
        self.plan = self.state.inner.cache.plan if self.state else plan_cache(self.model, **self.memory)
        if settings.compress is not None and (reason := why_not_compressed(self.profile, self.plan)):
            raise CacheError(f"Cannot compress: {reason}. Drop --compress.")

    def _cache_options(self) -> dict[str, Any]:
        if self.state is not None:
            return options_of(self.state.inner.cache.plan.sizing, self.state.inner.cache.plan.packing)
        memory = self.settings.memory
        if self.messages and memory.rolling_length and memory.keep_first is None:  # the system message must stay
            first = common_length(*(np.array(self._encode(self.messages, text)) for text in "ab"))
            memory = replace(memory, keep_first=first)
        return memory.overrides()

    def check_is_a_chat(self) -> None:
        if self.messages is None:
            resume = self.settings.resume
            cause = f"{resume} is not a saved chat" if self.state else "This model has no chat template"
            raise CacheError(f"{cause}. Use cachekit generate to continue plain text.")

    def answer(self, text: str, in_chat: bool = False) -> None:
        """If the reply is interrupted or fails, what there is of it is kept and shown before that is raised."""
        started, as_json = time.perf_counter(), self.settings.as_json
        if not is_text(text):
            raise CacheError(NOT_TEXT)
        earlier = self._earlier_turns(text) if in_chat else self.messages
        self._check_length(len(ids := self._encode(earlier, text)))
        reused = self._compress(earlier, text, ids, in_chat)
        state, found = self._prefill(ids)
        self.state, reused, tokens = state, found if reused is None else reused, list[int]()
        first, cut_by = time.perf_counter(), None
        streamer = None if as_json else _Streamer(self.tokenizer, skip_special_tokens=True)
        options = {"num_beams": 1, "num_return_sequences": 1, **with_sampling(self.settings.replies.options())}
        try:
            for token in decode(state, tokenizer=self.tokenizer, generator=self.generator, **options):
                tokens.append(int(token))
                if streamer is not None:
                    streamer.put(token.cpu())
        except (CacheError, KeyboardInterrupt) as error:
            if not tokens:
                raise
            cut_by = error
        # The first token comes from the prefill's logits, so it takes no step.
        rate = (len(tokens) - 1) / (time.perf_counter() - first) if len(tokens) > 1 else None
        answer = self.tokenizer.decode(tokens, skip_special_tokens=True)
        if earlier is not None:
            self.messages = [*earlier, {"role": "user", "content": text}, {"role": "assistant", "content": answer}]
        state.inner.messages = self.messages
        report = {
            "text": answer,
            "tokens": tokens,
            "finished": bool(state.finished),
            "prompt_tokens": len(ids),
            "reused_tokens": reused,
            "prefill_seconds": first - started,
            "tokens_per_second": rate,
            "cache_bytes": state.inner.cache.nbytes,
        }
        if streamer is None:
            print(json.dumps(report), flush=True)
        else:
            streamer.end()
        print(_summary(report, cut_short=cut_by is not None), file=sys.stderr)
        self._store(state)
        if self.settings.save:
            state.save(self.settings.save)
        self._warn_past_context(state.length)
        if cut_by is not None:
            raise cut_by

    def reset(self) -> None:
        self.messages = [turn for turn in (self.messages or [])[:1] if turn["role"] == "system"]
        first = self.state and _ids(self.state)[:1]
        self._drop_compressed()
        if first and self.settings.save:
            self.state = self._prefill(first)[0]
            self.state.inner.messages = self.messages
            self.state.save(self.settings.save)
        print("The chat starts anew.", file=sys.stderr)

    def _compressed_tokens(self) -> int:
        return 0 if self.state is None else self.state.inner.last.compressed[0]

    def _drop_compressed(self) -> None:
        """A compressed state is of no use once its beginning has changed."""
        if self._compressed_tokens():
            self.state = None

    def _store(self, state: DecodeState) -> None:
        inner, store, profile = state.inner, self.store, state.inner.engine.profile
        if store is not None and not store.why_unusable(profile, 1, None):
            store.keep(profile, inner.last, store.key(profile, inner.cache, inner.last.identity, None))
            if store.disk is not None:
                store.disk.flush()  # the reply has been shown, and a chat may be ended in any way

    def _earlier_turns(self, text: str) -> Messages | None:
        """Those that leave room for `text` and a reply. A system message always stays."""
        limits = self.profile.context, self.plan.sizing.rolls and self.plan.sizing.limit
        if not self.messages or not (limit := min(filter(None, limits), default=0)):
            return self.messages
        room = limit - min(self.max_new_tokens, limit // 2)
        messages = self.messages
        if len(self._encode(messages, text)) <= room:
            return messages
        starts = [*(place for place, message in enumerate(messages) if message["role"] == "user"), len(messages)]

        def without(turns: int) -> Messages:
            return messages[: starts[0]] + messages[starts[turns] :]

        # Half of the room is cleared, as what stays is computed again.
        most = min(room, (room + len(self._encode(without(len(starts) - 1), text))) // 2)
        dropped = bisect_left(range(len(starts) - 1), True, key=lambda n: len(self._encode(without(n), text)) <= most)
        if dropped:
            self._drop_compressed()
            turns = "turn" if dropped == 1 else f"{dropped} turns"
            print(f"The context of {limit:,} tokens is full, so the chat forgets its oldest {turns}.", file=sys.stderr)
        return without(dropped)

    def _encode(self, earlier: Messages | None, text: str, for_a_reply: bool = True) -> list[int]:
        if earlier is not None:
            turns, options = [*earlier, {"role": "user", "content": text}], {"add_generation_prompt": for_a_reply}
            return self.tokenizer.apply_chat_template(turns, **options, return_dict=True)["input_ids"]
        before = [] if self.state is None else _ids(self.state)
        return before + self.tokenizer(text, add_special_tokens=not before)["input_ids"]

    def _compress(self, earlier: Messages | None, text: str, ids: list[int], in_chat: bool) -> int | None:
        """Compress the prompt if that is due, and then return how many of its tokens were reused."""
        if self.settings.compress is None:
            return None
        # A later turn must begin with these very tokens, and templates rewrite what opens a reply.
        ids = ids[: common_length(np.array(ids), np.array(self._encode(earlier, text, for_a_reply=False)))]
        done = self._compressed_tokens()
        if self.state is not None and _ids(self.state)[:done] != ids[:done]:
            done = 0
        if in_chat and len(ids) - done < max(done, _WORTH_COMPRESSING):  # each time reads all of it again
            return None
        self.state, reused = self._prefill(ids)
        try:
            with _progress("compress", len(ids), len(ids)) as progress:
                self.state.inner.compress(self.settings.compress, Rereading(self.tokenizer, progress))
        except CacheError as refusal:
            if not in_chat:
                raise
            warnings.warn(f"The chat goes on as it is. {refusal}", stacklevel=1)
        return reused

    def _check_length(self, count: int) -> None:
        """Now, and not after minutes of prefill."""
        plan, count = self.plan, self.plan.sizing.held(count)
        if count > (context := self.profile.context or count) and self.profile.has_position_table:
            raise CacheError(f"The prompt has {count:,} tokens, and the model positions for {context:,}. Shorten it.")
        room = device_memory(torch.device("cpu") if plan.sizing.offloaded else self.profile.device)
        if plan.nbytes_at_most(1, count) > room and (nbytes := replace(plan, length=count).nbytes) > room:
            raise CacheError(
                f"The prompt has {count:,} tokens, whose cache takes {format_bytes(nbytes)}, and the device has "
                f"{format_bytes(room)}. Shorten it, or pass --nbits 4."
            )
        self._warn_past_context(count)

    def _warn_past_context(self, count: int) -> None:
        if count > (context := self.profile.context or count) and not self._warned:
            self._warned = True
            message = f"The text has {count:,} tokens, past the model's context of {context:,}. Replies may be garbled."
            warnings.warn(message, stacklevel=1)

    def _prefill(self, ids: list[int]) -> tuple[DecodeState, int]:
        compile, cache = COMPILE[self.settings.compile], None if self.state is None else self.state.cache
        options = {"max_new_tokens": self.max_new_tokens, **({} if self.state else self.memory)}
        # The store would compute anew what has been compressed.
        store = None if self._compressed_tokens() else self.store
        total = self.plan.sizing.held(len(ids))
        with _progress("prefill", total, total - (self.state.length if self.state else 0)) as progress:
            return run_prefill(self.model, [ids], None, cache, None, compile, options, store, progress)


def _resumed(path: Path, model: Any) -> DecodeState:
    try:
        return load(path, model)
    except OtherWeights as error:
        raise CacheError(f"{error} --dtype and --weight-bits must be the same too.") from error


def _ids(state: DecodeState) -> list[int]:
    """Of its one row, without padding."""
    return state.tokens[0, state.attention_mask[0].bool()].tolist()


def is_text(text: str) -> bool:
    """Python keeps a byte that it could not decode as half of a character."""
    return not re.search("[\0\ud800-\udfff]", text)


@contextmanager
def _progress(work: str, total: int, new: int) -> Iterator[Callable[[int], None] | None]:
    if new < _LONG_PREFILL:
        yield None
    elif not sys.stderr.isatty():
        yield lambda done: print(f"{work} {done}/{total} tokens", file=sys.stderr)
    else:
        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(f"{work.title()}: {total:,} tokens", total=total)
            yield lambda done: bar.update(task, completed=done)


def _summary(report: dict[str, Any], cut_short: bool) -> str:
    reused = f" ({report['reused_tokens']} reused)" if report["reused_tokens"] else ""
    rate = f" at {report['tokens_per_second']:.1f} tokens/s" if report["tokens_per_second"] else ""
    cut = "" if report["finished"] or cut_short else ", stopped by --max-new-tokens"
    return (
        f"{report['prompt_tokens']} prompt tokens{reused} in {report['prefill_seconds']:.2f} s, "
        f"{len(report['tokens'])} new{rate}{cut}, cache {format_bytes(report['cache_bytes'])}"
    )
