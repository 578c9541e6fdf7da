"""The part of a round that makes tokens: one for each request, and more where its draft was right."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from cachekit.batching.choice import Choice
from cachekit.batching.drafts import proposals
from cachekit.batching.job import Job, engine_for, feed_jobs
from cachekit.engine.chunks import gains_from_padding
from cachekit.engine.engine import Engine
from cachekit.engine.regime import needs_own_forwards
from cachekit.memory.sequence import Sequence

# Runs an action on some jobs, in such a way that one that fails harms no other.
Isolating = Callable[[Callable[[list[Job]], None], list[Job]], None]
# The padding that drafts of unequal length may have in one forward, in tokens. Beyond it, another forward costs less.
_CPU_PADDING, _ACCELERATOR_PADDING = 16, 512


class Decoding:
    """Made anew for each round, which calls `run` once."""

    def __init__(self, engine: Engine, isolating: Isolating, longest_draft: int) -> None:
        self.engine, self.profile, self.isolating, self.longest_draft = engine, engine.profile, isolating, longest_draft
        self._moved: set[Job] = set()  # by a draft

    def run(self, jobs: list[Job]) -> None:
        """Check drafts, feed the other jobs their last token, and choose the next. None of them is prefilling."""
        self.isolating(self._speculate, [job for job in jobs if self._room_for_drafts(job)])
        jobs = [job for job in jobs if job not in self._moved]
        self.isolating(self._feed, [job for job in jobs if job.sequence.length < job.total])
        choice = self._choice([job for job in jobs if not job.reason and job.sequence.length == job.total])
        ahead = self._run_ahead(choice) if self.engine.can_run_ahead else {}
        choice.record()
        for job, sequence in ahead.items():
            if job.total == sequence.length:
                job.sequence = sequence

    def _choice(self, jobs: list[Job]) -> Choice:
        """It needs no isolating: a job's own rule that raises ends that job, and a shared one all who share it."""
        ready = {job: logits for job in jobs if (logits := job.sequence.logits) is not None}
        return Choice(ready, self.engine.device)

    def _feed(self, jobs: list[Job]) -> None:
        most_guessed = 0 if any(job.drafter for job in jobs) else min(job.remaining - 1 for job in jobs)
        feed_jobs(self.engine, {job: job.total for job in jobs}, min(most_guessed, self.longest_draft))

    def _run_ahead(self, choice: Choice) -> dict[Job, Sequence]:
        """Launch the next step before its tokens reach the host."""
        jobs, rows = choice.jobs, [job.row for job in choice.jobs]
        going = [
            place for place, job in enumerate(jobs) if job.remaining > 1 and job.drafter is None and self._room(job) > 0
        ]
        with suppress(Exception):  # the next round meets it again, and finds whose fault it is
            engine = engine_for(self.engine, jobs)
            if longer := engine.run_ahead(rows, [job.sequence for job in jobs], choice.tokens, going):
                return {jobs[place]: longer[place] for place in going}
        return {}

    def _room(self, job: Job) -> float:
        """How many tokens may follow the job's in a forward with other jobs."""
        return 0 if needs_own_forwards(self.profile, job.row) else self.engine.room(job.total)

    # Drafts.

    def _room_for_drafts(self, job: Job) -> int:
        if job.drafter is None or job.sequence.length == job.total:
            return 0
        return int(max(min(job.drafter.count, self.longest_draft, job.remaining - 1, self._room(job)), 0))

    def _speculate(self, jobs: list[Job]) -> None:
        counts = {job: self._room_for_drafts(job) for job in jobs if job not in self._moved}
        drafts = proposals(counts, self.profile)
        for group in self._padded_groups(drafts):
            count = len(drafts[group[0]])
            filled = {job: [*drafts[job], *[job.row.last] * count][:count] for job in group}
            feed_jobs(self.engine, {job: job.total for job in group}, drafts=filled)
            self._accept({job: drafts[job] for job in group})

    def _padded_groups(self, drafts: dict[Job, list[int]]) -> Iterator[list[Job]]:
        """Each has its longest draft first. Jobs with no draft may be left for the plain step."""
        allowed = _ACCELERATOR_PADDING if gains_from_padding(self.engine.device) else _CPU_PADDING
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

    def _accept(self, drafts: dict[Job, list[int]]) -> None:
        """Each token is chosen as without a draft. While it is the draft's, the engine has the logits after it."""
        going, accepted = list(drafts), dict.fromkeys(drafts, 0)
        self._moved.update(going)
        for at in range(max(map(len, drafts.values())) + 1):
            self._choice(going).record()
            going = [job for job in going if not job.reason and [job.generated[-1].token] == drafts[job][at : at + 1]]
            if not going:
                break
            accepted |= dict.fromkeys(going, at + 1)
            self._feed(going)
        for job in drafts:
            self.engine.lookahead.give_up(job.sequence)
            job.drafter.learn(len(drafts[job]), accepted[job])
