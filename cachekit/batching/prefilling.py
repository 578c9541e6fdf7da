"""The part of a round that computes prompts, and the tokens of requests that were set aside."""

from collections.abc import Collection
from contextlib import nullcontext

import torch

from cachekit.batching.job import Job, engine_for, feed_jobs
from cachekit.batching.reuse import Reuse
from cachekit.engine.chunks import chunk_size, gains_from_padding
from cachekit.engine.engine import Engine
from cachekit.engine.regime import can_stop, first_stop, needs_own_forwards, regime_of
from cachekit.engine.resume import before_hidden
from cachekit.prompts.media import refusing_mismatch


def round_tokens(device: torch.device) -> int:
    return 8192 if gains_from_padding(device) else 512


def _go_back_for_hidden(job: Job) -> None:
    """For one that has taken a sequence from elsewhere."""
    job.sequence = before_hidden(job.sequence, job.row, job.hidden_layers)


class Prefilling:
    """Made anew for each round. It may compute `tokens` more before the running requests get their turn."""

    def __init__(self, engine: Engine, reuse: Reuse) -> None:
        self.engine, self.profile, self.reuse, self.common = engine, engine.profile, reuse, reuse.common
        self.tokens = self.chunk = engine.chunk or round_tokens(engine.device)

    def _is_alone(self, job: Job) -> bool:
        return needs_own_forwards(self.profile, job.row)

    def start(self, job: Job, running: Collection[Job], claims: set[bytes]) -> int | None:
        """For a job that may be about to run. Returns what `Reuse.count` takes."""
        stored = None if self._is_alone(job) else self.reuse.start(job, running)
        self.claim_prefix(job, claims)
        _go_back_for_hidden(job)
        return stored

    def claim_prefix(self, job: Job, claims: set[bytes]) -> None:
        """Of the jobs that lack the same prefix, the first claims it and the others await it."""
        job.awaited = 0
        if job.hashes is None or not job.is_prefilling or job.is_private or self._is_alone(job):
            return
        self.common.catch_up(job)
        _go_back_for_hidden(job)
        if fork := next((length for length in self.common.forks(job) if length > job.sequence.length), 0):
            job.awaited = fork if (prefix := job.hashes[: fork + 1].tobytes()) in claims else 0
            claims.add(prefix)

    def goals(self, jobs: list[Job], chunk: int) -> dict[Job, int]:
        """The lengths that the first of these jobs are to reach next."""
        goals = {}
        for job in jobs:
            if self.tokens > 0:
                goals[job] = self._goal_alone(job) if self._is_alone(job) else self._goal(job, chunk)
                self.tokens -= goals[job] - job.sequence.length
        return goals

    def _goal(self, job: Job, chunk: int) -> int:
        row, length, regime = job.row, job.sequence.length, regime_of(self.profile, job.row)
        stops = [*self.common.forks(job), *job.marks]
        splits = chunk_size(self.engine, 1) is not None and self.profile.traits.cold_scan != "refuse"
        if splits and row.total - length > chunk:  # a shorter one is not worth a second forward
            later = [*(stop for _, stop, _ in row.media), first_stop(self.profile, row.total)]
            end = length + min(self.tokens, chunk)
            stops += [stop for stop in (end, *later) if stop >= end]
        return min(
            [row.total, *(stop for stop in stops if stop > length and can_stop(self.profile, row, regime, stop))]
        )

    def _goal_alone(self, job: Job) -> int:
        """The forwards that it first had: one for the prompt, and one for each token after that."""
        restart = 0 if self.profile.dynamic_rope else first_stop(self.profile, job.total)
        return max(job.prompt.total, restart, job.sequence.length + 1)

    def feed(self, goals: dict[Job, int], jobs: list[Job]) -> None:
        goals, store = {job: goals[job] for job in jobs if job.sequence.length < goals[job]}, self.reuse.store
        has_media = any(job.sequence.length < stop for job in goals for _, stop, _ in job.prompt.media)
        with refusing_mismatch(warm=False) if has_media else nullcontext():
            for job in goals:  # one that shares forwards has asked the store already
                if store and not job.sequence.length and self._is_alone(job) and (key := self.reuse.key(job)):
                    contents, reused = store.prefill(engine_for(self.engine, [job]), job.row.as_prompt(goals[job]), key)
                    job.take(contents.sequences[0].without_checkpoints(), reused)
            feed_jobs(self.engine, goals)
        for job in goals:
            self.common.note(job)
            if job.sequence.length in self.common.forks(job) and not self._is_alone(job):
                self.common.offer(job, job.sequence)
            if job.sequence.length in job.marks:
                self.reuse.keep(job)
