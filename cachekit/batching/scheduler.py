"""Decides which requests run. A round admits some, prefills a chunk, and makes the next token of each."""

import traceback
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial

import torch

from cachekit.batching.decoding import Decoding
from cachekit.batching.job import Job
from cachekit.batching.memory import Budget
from cachekit.batching.prefilling import Prefilling
from cachekit.batching.reuse import Reuse
from cachekit.engine.chunks import gains_from_padding
from cachekit.engine.engine import Engine
from cachekit.engine.regime import regime_of, restarted
from cachekit.engine.rolling import rolled_row
from cachekit.store.prefixes import Prefixes

_CPU_ROWS, _ACCELERATOR_ROWS = 64, 256


class Scheduler:
    """Requests run in the order of their arrival, and the newest is the first to be set aside. So none starves.

    Any thread may append to `arrivals` and `cancelled`. All else is for one thread at a time.
    """

    def __init__(self, engine: Engine, budget: Budget, max_rows: int | None, store: Prefixes | None) -> None:
        self.engine, self.profile, self.cache, self.budget = engine, engine.profile, engine.cache, budget
        self.cache.core.is_running = True  # nobody else sees it, so a batch can stay there from round to round
        self.limit_rows(max_rows or (_ACCELERATOR_ROWS if gains_from_padding(engine.device) else _CPU_ROWS))
        self.arrivals, self.cancelled = deque[Job](), deque[Job]()
        self.waiting: OrderedDict[Job, None] = OrderedDict()  # these two are ordered sets, oldest first
        self.running: dict[Job, None] = {}
        self.reuse = Reuse(engine, store, self.running)
        self.max_tokens: int | None = None  # in a forward that checks drafts
        self._warned = False

    def limit_rows(self, count: int) -> None:
        self.max_rows = count
        self._rows = count  # fewer after memory has run short, until a request ends

    @property
    def has_work(self) -> bool:
        return bool(self.arrivals or self.waiting or self.running)

    def round(self) -> None:
        """Take in what has arrived, compute about one chunk of prompts, and then make a token for each ready job."""
        self._queue_arrivals()
        self.release_ended()
        if not self.has_work:
            return
        self.reuse.check_model()
        self._warn_if_slow()
        with torch.inference_mode(False), torch.no_grad():
            self._cut_back_rows()
            self._prefill(Prefilling(self.engine, self.reuse))
            self._make_room()
            ready = [job for job in self.running if not job.is_prefilling]
            Decoding(self.engine, self._isolating, self._longest_draft(ready)).run(ready)
            self.reuse.caller_has_run |= any(job.sampler.own or job.sampler.criteria for job in ready)
        self.release_ended()

    def _queue_arrivals(self) -> None:
        while self.arrivals:
            if not (job := self.arrivals[0]).reason and job not in self.waiting:
                self.reuse.arrive(job)
                self.waiting[job] = None
            self.arrivals.popleft()  # last, so that an interrupt loses no job

    def _prefill(self, prefilling: Prefilling) -> None:
        while prefilling.tokens > 0 and (self.waiting or any(job.is_prefilling for job in self.running)):
            self._admit(prefilling)
            if not (goals := self._next_goals(prefilling)):
                return
            self._isolating(partial(prefilling.feed, goals), list(goals))
            self.budget.learn(goals)
            self.release_ended()

    def release_ended(self) -> None:
        """Free what requests that have ended hold."""
        for job in [job for job in self.running if job.reason]:
            if job.reason in ("stop", "length"):
                self.reuse.keep(job)
            self._remove(job)
            self._rows = self.max_rows
        while self.cancelled:
            self._remove(self.cancelled[0])
            self.cancelled.popleft()
        self.cache.core.keep_only({job.sequence for job in self.running})

    def _remove(self, job: Job) -> None:
        self.reuse.common.leave(job)
        self.running.pop(job, None)
        self.waiting.pop(job, None)
        job.release()

    def _warn_if_slow(self) -> None:
        if (reason := self.profile.why_fed_as_given()) and len(self.running) > 1 and not self._warned:
            self._warned = True
            warnings.warn(f"Each request gets forwards of its own, which is slow: {reason}.", stacklevel=1)

    def _cut_back_rows(self) -> None:
        """A row that rolls, or comes to need other rotary frequencies, is computed again and shares no more."""
        for job in self.running if self.cache.plan.sizing.rolls or self.profile.rope_threshold else ():
            self._roll(job)
            if (regime := regime_of(self.profile, job.row)) != regime_of(self.profile, job.prompt):
                self.reuse.common.leave(job)
            job.sequence = restarted(self.profile, job.sequence, regime)

    def _roll(self, job: Job) -> None:
        if self.cache.plan.sizing.dropped(job.total):
            self.reuse.common.leave(job)
            job.roll(*rolled_row(self.profile, self.cache.plan.sizing, job.row, job.sequence))

    def _isolating(self, action: Callable[[list[Job]], None], jobs: list[Job]) -> None:
        """If `action` fails, try it on each half of the jobs. Only one that fails alone is at fault."""
        if not (jobs := [job for job in jobs if job in self.running and not job.reason]):
            return None
        try:
            return action(jobs)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)
            if len(jobs) == 1 and not (isinstance(error, torch.OutOfMemoryError) and len(self.running) > 1):
                return jobs[0].end("error", error)
        if len(jobs) == 1:
            self._set_newest_aside()
            return None
        self._isolating(action, jobs[: len(jobs) // 2])
        return self._isolating(action, jobs[len(jobs) // 2 :])

    # Who runs.

    def _longest_draft(self, ready: list[Job]) -> int:
        count = self.budget.longest_draft(self.running, self.reuse.common)
        return min(count, self.max_tokens // len(ready) - 1) if self.max_tokens and ready else count

    def _next_goals(self, prefilling: Prefilling) -> dict[Job, int]:
        """For the running jobs that lack tokens which no other is about to compute."""
        jobs = [job for job in self.running if job.is_prefilling and not job.awaited]
        if jobs and len(self.running) == 1:  # others were admitted with room for their whole prompts
            return prefilling.goals(jobs, self.budget.longest_chunk(jobs[0], prefilling.chunk))
        return prefilling.goals(jobs, prefilling.chunk)

    def _admit(self, prefilling: Prefilling) -> None:
        """Start waiting jobs while there are rows and memory for them, and this round has tokens left to compute."""
        claims: set[bytes] = set()
        for job in self.running:
            prefilling.claim_prefix(job, claims)
        spare = self._make_room()
        lacking = sum(job.total - job.sequence.length for job in self.running if job.is_prefilling and not job.awaited)
        while self.waiting and len(self.running) < self._rows and lacking < prefilling.tokens:
            self.reuse.check_model(before_sharing=True)
            if error := self.reuse.why_not_started(job := next(iter(self.waiting))):
                job.end("error", error)
                self._remove(job)
                continue
            self._roll(job)  # it may have been set aside when full
            stored = prefilling.start(job, self.running, claims)
            self.budget.learn([job])
            if (spare := self.budget.spare_with(job, spare, self.running, self.reuse.common)) < 0 and self.running:
                job.set_aside()
                break
            self.running[job] = None
            del self.waiting[job]
            self.reuse.count(job, stored)
            lacking += 0 if job.awaited else job.total - job.sequence.length

    def _make_room(self) -> float:
        """Returns the bytes to spare. The oldest job always stays, as `add` has checked that it fits."""
        common = self.reuse.common
        if (spare := self.budget.spare(self.running, common)) < 0:
            common.drop(but_for=self.running)
            while (spare := self.budget.spare(self.running, common)) < 0 and len(self.running) > 1:
                self._set_newest_aside()
                common.drop(but_for=self.running)
            if spare < 0:
                common.drop()
        return spare

    def _set_newest_aside(self) -> None:
        """No job is admitted until one ends: the pages that a window frees for a moment would not last for it."""
        self._set_aside(next(reversed(self.running)))
        self._rows = len(self.running)

    def _set_aside(self, job: Job) -> None:
        """It frees its memory, and is computed again when its turn comes."""
        self.waiting[job] = None
        self.waiting.move_to_end(job, last=False)
        del self.running[job]
        job.set_aside()

    def set_all_aside(self) -> int:
        """Returns the bytes that they held."""
        held = self.budget.held(self.running, self.reuse.common.sequences)
        for job in list(reversed(self.running)):
            self._set_aside(job)
        self.reuse.common.drop()
        self.cache.core.clear()
        self._rows = self.max_rows
        return held
