"""One run of a manager's thread: transformers' requests go in, and its outputs come out."""

import logging
import threading
from collections.abc import Hashable, Iterable
from contextlib import nullcontext
from dataclasses import astuple
from typing import Any, NamedTuple

from transformers.generation.continuous_batching.continuous_api import OutputRouter
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestState, RequestStatus

from cachekit.batching.batcher import Batcher, Request
from cachekit.batching.job import Job
from cachekit.errors import CacheError
from cachekit.model.walk import Version
from cachekit.patching.continuous.options import job_for
from cachekit.patching.settings import CallReport

_logger = logging.getLogger("cachekit")


class Arrival(NamedTuple):
    state: RequestState
    seeds: list[int]  # its own, and one for each further sequence that it asks for
    scope: Hashable  # of the store
    version: Version  # of the model

    @property
    def states(self) -> list[RequestState]:
        children = [self.state.fork(f"{self.state.request_id}__child#{i}") for i in range(self.state.num_children)]
        return [self.state, *children]


class Session:
    """Stands where transformers keeps its batch processor. `transformers serve` reads its cache and scheduler."""

    def __init__(self, batcher: Batcher, router: OutputRouter, logprobs: bool) -> None:
        self.batcher, self.router, self.logprobs = batcher, router, logprobs
        self.max_single_request_tokens = batcher.scheduler.budget.longest()
        self._states: dict[Job, RequestState] = {}
        self._by_name: dict[str, list[Job]] = {}  # a request's job, and its children's
        self._changed: dict[Job, None] = {}
        self._tokens = self._computed = self._new = 0
        self._releasing = threading.Lock()  # several threads may hold a pause

    def add(self, arrival: Arrival) -> None:
        family = []
        for state, seed in zip(arrival.states, arrival.seeds, strict=True):
            try:
                store = self.batcher.scheduler.reuse.store
                with store.scopes.entered(arrival.scope) if store else nullcontext():
                    job = job_for(self.batcher, state, self.max_single_request_tokens, self.logprobs, seed)
                job.version = arrival.version
                job.on_change = self._changed.setdefault
                self.batcher.submit(job)
            except Exception as error:
                self.router.fail_and_deliver(state, error)
                continue
            family.append(job)
            self._states[job], self._by_name[state.request_id] = state, family if len(family) == 1 else [job]

    def cancel(self, name: str) -> None:
        """As in transformers, nothing is delivered, and children go along until they have parted from it."""
        family = self._by_name.get(name, [])
        for job in family[:1] if family and family[0].generated else family:
            Request(self.batcher, job).cancel()

    def step(self) -> bool:
        try:
            return self.batcher.step()
        finally:
            self._deliver()

    def close(self, error: Exception) -> None:
        """Fail what is unfinished."""
        for job in list(self._states):
            job.end("error", error)
        self._deliver()
        self.batcher.scheduler.release_ended()

    @property
    def report(self) -> CallReport:
        counts = self._tokens, self._tokens - self._computed, self._computed, self._new
        return CallReport(True, None, *counts, *astuple(self.batcher.scheduler.engine.tally))

    def _deliver(self) -> None:
        outputs: list[GenerationOutput] = []
        for job in list(self._changed):
            del self._changed[job]
            if (state := self._states.get(job)) is None:
                continue
            if job.reason != "cancelled":
                outputs += self._outputs(job, state)
            if job.reason:
                self._forget(job)
        self.router.deliver_batch(outputs)

    def _outputs(self, job: Job, state: RequestState) -> Iterable[GenerationOutput]:
        if state.status == RequestStatus.PENDING:
            state.status = RequestStatus.DECODING
            state.lifespan = (job.started or state.lifespan[0], -1)
        error: Any = job.error
        for step in job.generated[state.generated_len() :]:
            state.update_and_check_completion(step.token, step.logprob if self.logprobs else None)
            if state.streaming and not step.reason:
                yield state.to_generation_output()
        total, longest = job.prompt_tokens + len(job.generated), self.max_single_request_tokens
        if job.reason == "length" and total == longest and len(job.generated) != state.max_new_tokens:
            error = CacheError(f"The request filled the cache at {total} tokens, before its end. Allow more memory.")
        if job.reason:
            state.error = error and str(error)
            state.status = RequestStatus.FAILED if error else RequestStatus.FINISHED
            yield state.to_generation_output()

    def _forget(self, job: Job) -> None:
        name = self._states.pop(job).request_id
        if self._by_name.get(name, [None])[0] is job:
            del self._by_name[name]
        if job.generated:
            self._tokens, self._computed = self._tokens + job.prompt_tokens, self._computed + job.computed
            self._new += len(job.generated)
            counts = job.prompt_tokens, job.prompt_tokens - job.computed, job.computed, len(job.generated)
            _logger.info("request served: %d prompt tokens, %d reused, %d computed; %d new tokens", *counts)

    # What others read of a batch processor.

    @property
    def cache(self) -> "Session":
        return self

    scheduler = cache

    @property
    def active_requests(self) -> dict[str, RequestState]:
        return self._named(self.batcher.scheduler.running)

    @property
    def waiting_requests(self) -> dict[str, RequestState]:
        return self._named(self.batcher.scheduler.waiting)

    def _named(self, jobs: Iterable[Job]) -> dict[str, RequestState]:
        return {state.request_id: state for state in map(self._states.get, list(jobs)) if state}

    def can_hold_request(self, tokens: int) -> bool:
        return tokens <= self.max_single_request_tokens

    def compute_free_capacity(self) -> float:
        scheduler = self.batcher.scheduler
        return max(1 - scheduler.budget.held(list(scheduler.running), []) / scheduler.budget.limit, 0)

    def release_memory(self) -> int:
        """Running requests are computed again afterwards."""
        with self._releasing:
            return self.batcher.scheduler.set_all_aside()
