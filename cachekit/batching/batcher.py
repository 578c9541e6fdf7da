"""Continuous batching as a caller sees it."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import GenerationConfig

from cachekit.batching.intake import Intake
from cachekit.batching.job import Job, Reason
from cachekit.batching.memory import Budget
from cachekit.batching.scheduler import Scheduler
from cachekit.engine.runner import state_runner
from cachekit.errors import CacheError, byte_count, whole_number
from cachekit.hf.factory import build_cache
from cachekit.model.wrappers import is_sharded
from cachekit.plan.options import memory_of
from cachekit.plan.planner import make_plan
from cachekit.steps.settings import Compile, compiling_of
from cachekit.store.prefixes import prefixes_of


class Batcher:
    """Runs many requests on one model. They join and leave between steps, and each gives what it would give alone.

    `max_bytes` bounds their keys, values and recurrent state. By default the device's free memory does.
    `generation_config` and `overrides` set up the cache, and are each request's defaults.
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
        tokenizer: Any = None,
        **overrides: Any,
    ) -> None:
        runner, store = state_runner(model), prefixes_of(prefix_cache)
        max_bytes = None if max_bytes is None else byte_count("max_bytes", max_bytes, 1)
        max_rows = None if max_rows is None else whole_number("max_rows", max_rows)
        if max_bytes is None and is_sharded(runner.model):
            raise CacheError("Each rank has other free memory, and all must run the same requests. Pass max_bytes.")
        self.intake = Intake(runner, generation_config, overrides, tokenizer)
        plan = make_plan(runner.model, memory_of(options := self.intake.options))
        cache = build_cache(runner.model, plan.unreserved())
        implied = compile is None and runner.call is not model  # as in `prefill`
        runner.chunk, runner.resets_rotary = options.prefill_chunk_size, True
        runner.compile_for(cache, compiling_of(implied or compile, options, lenient=implied))
        budget = Budget(runner, cache.plan, max_bytes, reserves=plan.sizing.reserved)
        self.scheduler = Scheduler(runner, cache, budget, max_rows, store)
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
        **overrides: Any,
    ) -> "Request":
        """Queue one row: its ids, a tokenizer's or a processor's output, or a state, which stays as it is.

        Any thread may call it. With `logprobs=k`, the request also reports the k likeliest tokens of each step.
        """
        rules = {"logits_processor": logits_processor, "stopping_criteria": stopping_criteria}
        return self.submit(self.job(prompt, generator=generator, logprobs=logprobs, **rules, **overrides))

    def job(self, prompt: Any, **options: Any) -> Job:
        return self.intake.job(prompt, self.scheduler.cache.plan, self.scheduler.reuse.store, **options)

    def submit(self, job: Job) -> "Request":
        self.scheduler.budget.check_fits(job)
        self.scheduler.arrivals.append(job)
        return Request(self, job)

    def step(self) -> bool:
        """Run one round, and return whether work is left. If another thread is running one, this follows it."""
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
        """Step until no work is left."""
        while self.step():
            pass

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        while not is_ready():
            if not self._if_idle(self.step):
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
            self._if_idle(self.scheduler.sweep)
        with self._news:
            self._news.notify_all()


class Request:
    """Made by `Batcher.add`. Iterating it yields its tokens as they come, and steps the batcher if nobody else does."""

    def __init__(self, batcher: Batcher, job: Job) -> None:
        self._batcher, self.job = batcher, job

    def __repr__(self) -> str:
        return f"Request({len(self.job.steps)} tokens, {self.finish_reason or 'unfinished'})"

    @property
    def tokens(self) -> list[int]:
        """The new ones so far, with the stop token."""
        return [step.token for step in self.job.steps]

    @property
    def logprobs(self) -> list[float] | None:
        """Of each token, before any processor. None unless `add` was given `logprobs`."""
        return [step.logprob for step in self.job.steps] if self.job.has_logprobs else None

    @property
    def top_logprobs(self) -> list[list[tuple[int, float]]] | None:
        """For each step, the likeliest ids with their log-probabilities, best first."""
        return [list(step.top) for step in self.job.steps] if self.job.has_logprobs else None

    @property
    def finish_reason(self) -> Reason | None:
        return self.job.reason

    @property
    def error(self) -> BaseException | None:
        return self.job.error

    def cancel(self) -> None:
        """End it and free its memory. The tokens so far stay. It does nothing to a request that has ended."""
        if not self.job.reason:
            self._batcher._cancel(self.job)

    def __iter__(self) -> Iterator[int]:
        """If the request fails, this raises its error after the last token."""
        job, count = self.job, 0
        while True:
            self._batcher._wait_until(lambda seen=count: bool(job.reason) or len(job.steps) > seen)  # type: ignore[misc]
            if count == len(job.steps):
                break
            yield job.steps[count].token
            count += 1
        if job.error is not None:
            raise job.error
