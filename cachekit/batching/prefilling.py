"""The part of a round that computes prompts, and the tokens of requests that were set aside."""

from collections.abc import Collection
from contextlib import nullcontext

import torch

from cachekit.batching.job import Job
from cachekit.batching.reuse import Reuse
from cachekit.engine.advance import Advance, gains_from_padding
from cachekit.engine.chunks import chunk_size
from cachekit.engine.feed import fed_alone
from cachekit.engine.regime import can_stop, needs_own_forwards, regime_of
from cachekit.engine.runner import Runner
from cachekit.hf.cache import Cache
from cachekit.hf.contents import Sequence
from cachekit.prompts.media import refusing_mismatch


def round_tokens(device: torch.device) -> int:
    return 4096 if gains_from_padding(device) else 512


class Prefilling:
    """One round's. `tokens` are those that it may still compute before the running requests get their turn."""

    def __init__(self, runner: Runner, cache: Cache, reuse: Reuse, as_given: bool) -> None:
        self.runner, self.profile, self.cache = runner, runner.profile, cache
        self.reuse, self.common, self.as_given = reuse, reuse.common, as_given
        self.tokens = self.chunk = runner.chunk or round_tokens(runner.device)

    def _is_alone(self, job: Job) -> bool:
        """Whether it shares no forward with other jobs."""
        return self.as_given or needs_own_forwards(self.profile, job.row)

    def start(self, job: Job, running: Collection[Job], claims: set[bytes]) -> int | None:
        """For a job that may be about to run. Returns what `Reuse.count` takes."""
        stored = None if self._is_alone(job) else self.reuse.start(job, running)
        self.claim_prefix(job, claims)
        return stored

    def claim_prefix(self, job: Job, claims: set[bytes]) -> None:
        """Of the jobs that lack the same prefix, the first claims it and the others await it."""
        job.awaited = 0
        if job.keys is None or not job.is_prefilling or job.is_private or self._is_alone(job):
            return
        self.common.catch_up(job)
        if fork := next((length for length in self.common.forks(job) if length > job.sequence.length), 0):
            job.awaited = fork if (prefix := job.keys[: fork + 1].tobytes()) in claims else 0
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
        splits = chunk_size(self.runner, self.cache, 1) is not None and self.profile.traits.cold_scan != "refuse"
        if splits and row.total - length > chunk:  # a shorter one is not worth a second forward
            later = [*(stop for _, stop, _ in row.media), (self.profile.rope_threshold or 0) + 1]
            end = length + min(self.tokens, chunk)
            stops += [stop for stop in (end, *later) if stop >= end]
        return min(
            [row.total, *(stop for stop in stops if stop > length and can_stop(self.profile, row, regime, stop))]
        )

    def _goal_alone(self, job: Job) -> int:
        """The forwards that it first had: one for the prompt, and one for each token after that."""
        profile = self.profile
        restart = profile.rope_threshold + 1 if profile.rope_threshold and profile.is_long(job.total) else 0
        return max(job.prompt.total, 0 if profile.dynamic_rope else restart, job.sequence.length + 1)

    def feed(self, goals: dict[Job, int], jobs: list[Job]) -> None:
        jobs = [job for job in jobs if job.sequence.length < goals[job]]
        has_media = any(job.sequence.length < stop for job in jobs for _, stop, _ in job.prompt.media)
        with refusing_mismatch(warm=False) if has_media else nullcontext():
            if together := [job for job in jobs if not self._is_alone(job)]:
                advance = Advance(self.runner, self.cache, [j.row for j in together], [j.sequence for j in together])
                advance.advance({index: goals[job] for index, job in enumerate(together)})
                for job, sequence in zip(together, advance.sequences, strict=True):
                    _take(job, sequence, job.sequence.length)
                    self.common.note(job)
                    if sequence.length in self.common.forks(job):
                        self.common.offer(job, sequence)
                    if sequence.length in job.marks:
                        self.reuse.keep(job)
            for job in filter(self._is_alone, jobs):
                self._feed_alone(job, goals[job])
                self.common.note(job)

    def _feed_alone(self, job: Job, goal: int) -> None:
        row, store = job.prompt.extended(job.row.ids[job.prompt.total : goal]), self.reuse.store
        if store is not None and not job.sequence.length and (key := self.reuse.key(job)):
            contents, reused = store.fill(self.runner, self.cache, row.as_prompt(), key)
            _take(job, contents.sequences[0].without_checkpoints(), reused)
        else:
            _take(job, fed_alone(self.runner, self.cache, row, job.sequence), job.sequence.length)


def _take(job: Job, sequence: Sequence, start: int) -> None:
    job.sequence = sequence
    if not job.has_rolled:
        job.computed = min(job.computed + max(min(sequence.length, job.prompt_tokens) - start, 0), job.prompt_tokens)
