"""Continuous batching as a caller sees it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from cachekit.batching.intake import Intake
from cachekit.batching.job import Job, Reason
from cachekit.batching.memory import Budget
from cachekit.batching.scheduler import Scheduler
from cachekit.engine.engine import Engine
from cachekit.engine.lookahead import lookahead_for
from cachekit.engine.runner import compiling_for
from cachekit.errors import CacheError, byte_count, whole_number
from cachekit.graphs.settings import Compile
from cachekit.hf.factory import build_cache
from cachekit.model.profile import Profile
from cachekit.model.wrappers import is_sharded
from cachekit.plan.options import memory_of
from cachekit.plan.plan import make_plan
from cachekit.store.prefixes import prefixes_of


class Batcher:
    """Continuous batching: requests join and leave between steps, and each gives what it would give alone.

    >>> batcher = cachekit.Batcher(model, max_new_tokens=64)
    >>> requests = [batcher.add(tokenizer(text)) for text in texts]
    >>> batcher.run()
    >>> [(request.tokens, request.finish_reason) for request in requests]

    - `generation_config`, and `overrides` of its fields: they choose the cache, and are each request's defaults.
    - `max_bytes`: the most memory for keys, values and recurrent state. By default a share of what is free.
    - `max_rows`: the most requests that run at a time. By default 64 on a CPU and 256 elsewhere.
    - `prefix_cache`: a `PrefixCache`, to reuse the prompts and replies of requests that have ended.
    - `compile` and `lookahead`: as for `prefill`. `tokenizer`: needed for `stop_strings`.
    """

    def __init__(
        self,
        model: Any,
        generation_config: GenerationConfig | None = None,
        *,
        max_bytes: float | None = None,
        max_rows: int | None = None,
        prefix_cache: Any = None,
        compile: Compile = None,
        lookahead: bool | None = None,
        tokenizer: Any = None,
        **overrides: Any,
    ) -> None:
        profile, store = Profile.for_state(model), prefixes_of(prefix_cache)
        max_bytes = None if max_bytes is None else byte_count("max_bytes", max_bytes, 1)
        max_rows = None if max_rows is None else whole_number("max_rows", max_rows)
        if max_bytes is None and is_sharded(profile.model):
            raise CacheError("Each rank has other free memory, and all must run the same requests. Pass max_bytes.")
        self.intake = Intake(profile, generation_config, overrides, tokenizer)
        plan = make_plan(profile.model, memory_of(options := self.intake.options))
        cache, ahead = build_cache(profile.model, plan.unreserved()), lookahead_for(profile, plan, lookahead)
        engine = Engine.of(profile, cache, chunk=options.prefill_chunk_size, lookahead=ahead)
        engine = engine.compiled(compiling_for(profile, compile, options))
        self.scheduler = Scheduler(engine, Budget(engine, max_bytes, reserves=plan.sizing.reserved), max_rows, store)
        self._turn, self._news = threading.RLock(), threading.Condition()
        self._is_stepping = False

    def __repr__(self) -> str:
        running, waiting = len(self.scheduler.running), len(self.scheduler.waiting) + len(self.scheduler.arrivals)
        return f"Batcher({running} running, {waiting} waiting)"

    def add(
        self,
        prompt: Any,
        *,
        generator: torch.Generator | None = None,
        logits_processor: Any = None,
        stopping_criteria: Any = None,
        logprobs: int | None = None,
        hidden_layers: Sequence[int] | None = None,
        adapter: str | None = None,
        **overrides: Any,
    ) -> "Request":
        """Queue one prompt and return its `Request`. Any thread may call this. Nothing runs until the batcher steps.

        `prompt` is a list of ids, a tokenizer's or a processor's output, or a `DecodeState` of one row, which stays as
        it is. `overrides` are fields of `GenerationConfig`, such as `max_new_tokens`, or an `assistant_model`. A
        `generator` makes its samples repeatable. With `logprobs=k` it also reports each step's k likeliest tokens.

        - `hidden_layers`: indices into transformers' `hidden_states`, for the request's `hidden_states`.
        - `adapter`: a LoRA adapter's name, or "__base__" for none. By default the one that is active now.
        """
        rules = {"logits_processor": logits_processor, "stopping_criteria": stopping_criteria}
        rules |= {"hidden_layers": hidden_layers, "adapter": adapter}
        return self.submit(self.job(prompt, generator=generator, logprobs=logprobs, **rules, **overrides))

    def job(self, prompt: Any, **options: Any) -> Job:
        """For cachekit's own use: the first half of `add`, which checks a request and queues nothing."""
        return self.intake.job(prompt, self.scheduler.cache.plan, self.scheduler.reuse.store, **options)

    def submit(self, job: Job) -> "Request":
        """For cachekit's own use: the second half of `add`."""
        self.scheduler.budget.check_fits(job)
        self.scheduler.arrivals.append(job)
        return Request(self, job)

    def step(self) -> bool:
        """Run one round, and return whether work is left. Threads take turns.

        A round admits waiting requests, computes a chunk of their prompts, and gives each ready request a token.
        """
        self.scheduler.reuse.caller_has_run = True
        return self._round()

    def _round(self) -> bool:
        with self._turn:
            if self._is_stepping:
                raise CacheError("A logits processor or a criterion cannot step the batcher that is calling it.")
            try:
                self._is_stepping = True
                self.scheduler.round()
            finally:
                self._is_stepping = False
                with self._news:
                    self._news.notify_all()
            return self.scheduler.has_work

    def run(self) -> None:
        """Step until every request has ended. One that fails has its `error` set, and the others go on."""
        self.scheduler.reuse.caller_has_run = True
        while self._round():
            pass

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        self.scheduler.reuse.caller_has_run = True
        while not is_ready():
            if not self._if_idle(self._round):
                with self._news:
                    self._news.wait_for(lambda: is_ready() or not self._is_stepping)

    def _if_idle(self, action: Callable[[], object]) -> bool:
        if is_idle := self._turn.acquire(blocking=False):
            try:
                action()
            finally:
                self._turn.release()
        return is_idle

    def _cancel(self, job: Job) -> None:
        job.end("cancelled")
        self.scheduler.cancelled.append(job)
        if not self._is_stepping:  # or the round that is running will
            self._if_idle(self.scheduler.release_ended)
        with self._news:
            self._news.notify_all()


class Request:
    """One prompt in a `Batcher`, from its `add`.

    Iterating it yields its tokens as they come, and steps the batcher if no other thread does.
    """

    def __init__(self, batcher: Batcher, job: Job) -> None:
        self._batcher, self.job = batcher, job

    def __repr__(self) -> str:
        return f"Request({len(self.job.generated)} tokens, {self.finish_reason or 'unfinished'})"

    @property
    def tokens(self) -> list[int]:
        """The ids that it has generated so far, with the stop token."""
        return [step.token for step in self.job.generated]

    @property
    def logprobs(self) -> list[float] | None:
        """The log-probability of each of `tokens`, before any processor. None unless `add` was given `logprobs`."""
        return [step.logprob for step in self.job.generated] if self.job.has_logprobs else None

    @property
    def top_logprobs(self) -> list[list[tuple[int, float]]] | None:
        """For each step, the likeliest pairs of id and log-probability, best first. None as for `logprobs`."""
        return [list(step.top) for step in self.job.generated] if self.job.has_logprobs else None

    @property
    def hidden_states(self) -> torch.Tensor | None:
        """`[len(tokens), layers, width]`: the states that predicted each token. None without `hidden_layers`."""
        if not (layers := self.job.hidden_layers):
            return None
        if states := [step.hidden for step in self.job.generated if step.hidden is not None]:
            return torch.stack(states)
        profile = self._batcher.intake.profile
        return torch.empty(0, len(layers), profile.decoder.hidden_size, dtype=profile.dtype, device=profile.device)

    @property
    def finish_reason(self) -> Reason | None:
        """None until it ends, and then "stop", "length", "cancelled" or "error"."""
        return self.job.reason

    @property
    def error(self) -> BaseException | None:
        """The exception that ended it, or None."""
        return self.job.error

    def cancel(self) -> None:
        """End it and free its memory. The tokens so far stay. It does nothing to a request that has ended."""
        if not self.job.reason:
            self._batcher._cancel(self.job)

    def __iter__(self) -> Iterator[int]:
        """If the request fails, this raises its error after the last token."""
        job, count = self.job, 0
        while True:
            self._batcher._wait_until(lambda seen=count: bool(job.reason) or len(job.generated) > seen)  # type: ignore[misc]
            if count == len(job.generated):
                break
            yield job.generated[count].token
            count += 1
        if job.error is not None:
            raise job.error
