"""The part of a round that makes tokens: one for each request, and more where its draft was right."""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import compress
from math import inf

import torch

from cachekit.batching.drafts import proposals
from cachekit.batching.job import Job
from cachekit.batching.sampling import Choice
from cachekit.engine.advance import Advance, gains_from_padding, graph_rows
from cachekit.engine.feed import fed_alone
from cachekit.engine.regime import needs_own_forwards
from cachekit.engine.runner import Runner
from cachekit.engine.step import can_step, step
from cachekit.engine.verify import Verification, verifications
from cachekit.hf.cache import Cache
from cachekit.hf.contents import Sequence
from cachekit.memory.allocation import to_device

# Runs an action on some jobs, in such a way that one that fails harms no other.
Isolating = Callable[[Callable[[list[Job]], None], list[Job]], None]
# The padding that drafts of unequal length may have in one forward, in tokens. Beyond it, another forward costs less.
_CPU_PADDING, _ACCELERATOR_PADDING = 16, 512


class Decoding:
    """One round's. `as_given` is whether the model must be fed as a caller would feed it, one row at a time."""

    def __init__(self, runner: Runner, cache: Cache, as_given: bool, isolating: Isolating, longest_draft: int) -> None:
        self.runner, self.profile, self.cache = runner, runner.profile, cache
        self.as_given, self.isolating, self.longest_draft = as_given, isolating, longest_draft
        self._moved: set[Job] = set()  # by a draft

    def _is_alone(self, job: Job) -> bool:
        return self.as_given or needs_own_forwards(self.profile, job.row)

    def run(self, jobs: list[Job]) -> None:
        """Check drafts, feed the other jobs their last token, and choose the next. None of them is prefilling."""
        self.isolating(self._speculate, [job for job in jobs if self._room_for_drafts(job)])
        jobs = [job for job in jobs if job not in self._moved]
        self.isolating(self._feed, [job for job in jobs if job.sequence.length < job.total])
        ready = {job: job.sequence.logits for job in jobs if not job.reason and job.sequence.length == job.total}
        choice = Choice({job: logits for job, logits in ready.items() if logits is not None}, self.runner.device)
        ahead = self._fed_ahead(choice)
        choice.record()
        for job, sequence in ahead.items():
            if job.total == sequence.length:
                job.sequence = sequence

    def _feed(self, jobs: list[Job]) -> None:
        together = [job for job in jobs if not self._is_alone(job)]
        if together and all(job.total - job.sequence.length == 1 for job in together) and self._can_step(together):
            longer = self._step(together, torch.tensor([[int(job.row.ids[-1])] for job in together], device="cpu"))
        else:
            rows, sequences = [job.row for job in together], [job.sequence for job in together]
            longer = Advance(self.runner, self.cache, rows, sequences).to_the_end() if together else []
        for job, sequence in zip(together, longer, strict=True):
            job.sequence = sequence
        for job in filter(self._is_alone, jobs):
            job.sequence = fed_alone(self.runner, self.cache, job.row, job.sequence)

    def _can_step(self, jobs: list[Job]) -> bool:
        return can_step(self.runner, self.cache, [job.row for job in jobs], [job.sequence for job in jobs])

    def _step(self, jobs: list[Job], tokens: torch.Tensor) -> list[Sequence]:
        spare = graph_rows(self.runner, len(jobs)) - len(jobs)
        rows = [job.row for job in (*jobs, *jobs[:1] * spare)]
        return step(self.runner, self.cache, rows, [*(job.sequence for job in jobs), *[None] * spare], tokens)

    def _room(self, job: Job) -> float:
        """How many tokens may follow the job's in one forward."""
        threshold = self.profile.rope_threshold if not self.profile.is_long(job.total) else None
        return (
            min(limit or inf for limit in (self.profile.context, threshold, self.cache.plan.sizing.limit)) - job.total
        )

    # A step ahead.

    def _fed_ahead(self, choice: Choice) -> dict[Job, Sequence]:
        """Where the next step is a replay, launch it before its tokens reach the host. The device then never waits."""
        stepper = self.runner.stepper
        if not (stepper and stepper.has_replayed) or self.profile.watch.latest.hooked:
            return {}
        places = [place for place, job in enumerate(choice.jobs) if self._can_go_ahead(job)]
        if not (jobs := [choice.jobs[place] for place in places]) or not self._can_step(jobs):
            return {}
        tokens = choice.tokens.clamp(max=self.profile.vocab - 1)[:, None]
        if len(jobs) < len(tokens):
            tokens = tokens[to_device(torch.tensor(places, device="cpu"), self.runner.device)]
        with suppress(Exception):  # the next round meets it again, and finds whose fault it is
            return dict(zip(jobs, self._step(jobs, tokens), strict=True))
        return {}

    def _can_go_ahead(self, job: Job) -> bool:
        return job.remaining > 1 and job.drafter is None and not self._is_alone(job) and self._room(job) > 0

    # Drafts.

    def _room_for_drafts(self, job: Job) -> int:
        if job.drafter is None or job.sequence.length == job.total or self._is_alone(job):
            return 0
        return int(max(min(job.drafter.count, self.longest_draft, job.remaining - 1, self._room(job)), 0))

    def _speculate(self, jobs: list[Job]) -> None:
        counts = {job: self._room_for_drafts(job) for job in jobs if job not in self._moved}
        drafts = proposals(counts, self.profile)
        for group in self._padded_groups(drafts):
            count = len(drafts[group[0]])
            rows = [job.row.extended([*drafts[job], *[job.row.ids[-1]] * count][:count]) for job in group]
            with closing(verifications(self.runner, self.cache, rows, [job.sequence for job in group])) as forwards:
                for forward in forwards:
                    self._accept(forward, {group[place]: drafts[group[place]] for place in forward.places})

    def _padded_groups(self, drafts: dict[Job, list[int]]) -> Iterator[list[Job]]:
        """Each has its longest draft first. Jobs with no draft may be left for the plain step."""
        allowed = _ACCELERATOR_PADDING if gains_from_padding(self.runner.device) else _CPU_PADDING
        jobs = sorted(drafts, key=lambda job: -len(drafts[job]))
        while jobs and (count := len(drafts[jobs[0]])):
            size = padding = 0
            for job in jobs:
                padding += count - len(drafts[job])
                if padding > allowed or count > min(self._room(job), job.drafter.count):
                    break
                size += 1
            yield jobs[:size]
            jobs = jobs[size:]
        for job in jobs:
            job.drafter.learn(job.drafter.count, 0)

    def _accept(self, forward: Verification, drafts: dict[Job, list[int]]) -> None:
        """Each token is chosen as without a draft. While it is the draft's, the logits after it are at hand."""
        places = {job: place for place, job in enumerate(drafts)}
        # A drafted token that overflows spoils the tokens before it too. Such a job takes a plain step instead.
        is_finite = (forward.logits.amax((1, 2)) < torch.inf).tolist()
        going, accepted = list(compress(drafts, is_finite)), dict.fromkeys(drafts, 0)
        self._moved.update(going)
        for at in range(forward.logits.shape[1]):
            Choice({job: forward.logits[places[job], at] for job in going}, self.runner.device).record()
            going = [job for job in going if not job.reason and [job.steps[-1].token] == drafts[job][at : at + 1]]
            accepted |= dict.fromkeys(going, at + 1)
            if not going:
                break
        for job, sequence in zip(drafts, forward.sequences([count + 1 for count in accepted.values()]), strict=True):
            job.sequence = sequence if job in self._moved else job.sequence
            job.drafter.learn(len(drafts[job]), accepted[job])
