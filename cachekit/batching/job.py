"""The inside of a batcher's request."""

import threading
import time
import traceback
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from cachekit.batching.sampler import JobSampler
from cachekit.engine.engine import Engine
from cachekit.memory.sequence import EMPTY, Sequence
from cachekit.model.identity import Identity
from cachekit.model.walk import Version
from cachekit.prompts.prompt import Row

Reason = Literal["stop", "length", "cancelled", "error"]
_ending = threading.Lock()  # any thread may cancel, and no token may follow that


class NewToken(NamedTuple):
    """One token that a job has generated."""

    token: int
    logprob: float
    top: list[tuple[int, float]]
    reason: Reason | None  # if it is the last
    hidden: torch.Tensor | None = None  # that predicted it, `[layers, width]`


class Job:
    """All else can be computed again from its prompt and what it has `generated`, so a failed round loses nothing.

    `start` is the sequence of the state that it continues, if any.
    """

    def __init__(self, prompt: Row, sampler: JobSampler, start: Sequence = EMPTY, scope: Hashable = None) -> None:
        self.prompt, self.sampler, self.start, self.scope = prompt, sampler, start, scope
        self.sequence, self._row = start, prompt
        self._earlier = np.empty(0, np.int64)  # the new tokens from before it last rolled
        self.has_logprobs = sampler.logprobs is not None
        self.generated: list[NewToken] = []
        self.error: BaseException | None = None
        self._cut_short: Reason | None = None
        self.is_private = start is not EMPTY  # whether its keys may be other than the model would compute now
        self.hashes: np.ndarray | None = None  # of its prompt, while it shares prefixes
        self.group: Hashable = None  # equal for the jobs that it may share them with
        self.marks: list[int] = []  # the lengths at which the store is to get its sequence
        self.awaited = 0  # the length of a prefix that another job is about to compute for it
        self.noise: dict[int, torch.Tensor] = {}  # for steps that are yet to be taken, by their number
        self.hidden_layers: tuple[int, ...] = ()
        self.adapter = prompt.adapter
        self.drafter: Any = None
        self.prompt_tokens, self.computed = prompt.total, 0  # and how many of them it had to compute
        self.started: float | None = None  # when it first ran, by `time.perf_counter`
        self.version: Version | None = None  # the model's, when the caller added it
        self.maker: Identity | None = None  # of its state or its encoder's output, or else of its first tokens
        self.on_change: Callable[[Job], object] | None = None  # called for each new token, and at its end
        self.keeps_sequence = False  # after its end

    @property
    def reason(self) -> Reason | None:
        return self._cut_short or (self.generated[-1].reason if self.generated else None)

    @property
    def row(self) -> Row:
        """The prompt and the new tokens."""
        if new := self.generated[len(self._earlier) + self._row.total - self.prompt.total :]:
            self._row = self._row.extended([step.token for step in new])
        return self._row

    @property
    def total(self) -> int:
        return self.prompt.total + len(self.generated) - len(self._earlier)

    @property
    def has_rolled(self) -> bool:
        return len(self._earlier) > 0

    @property
    def remaining(self) -> int:
        return self.sampler.max_new_tokens - len(self.generated)

    @property
    def is_prefilling(self) -> bool:
        """Whether it lacks more than its newest token."""
        return self.sequence.length < max(self.prompt.total, self.total - 1)

    def history(self, last: int | None = None) -> np.ndarray:
        """The ids that processors and criteria see, or the `last` of them."""
        pieces = self.sampler.history, self._earlier, self.row.ids[self.prompt.total :]
        return np.concatenate([own[-last:] for own in pieces])[-last:] if last else np.concatenate(pieces)

    def take(self, sequence: Sequence, start: int) -> None:
        """A longer sequence, which was computed from `start` on."""
        self.sequence = sequence
        if start < self.prompt_tokens and not self.has_rolled:
            self.computed = min(self.computed + min(sequence.length, self.prompt_tokens) - start, self.prompt_tokens)

    def roll(self, row: Row, sequence: Sequence) -> None:
        """The tokens that it keeps become its prompt."""
        earlier = np.append(self._earlier, self.row.ids[self.prompt.total :])
        if self.drafter is not None:
            self.drafter.sequence, self.drafter.trail = EMPTY, ()
        # One call, so that an interrupt finds all of it done or none.
        vars(self).update(prompt=row, _row=row, _earlier=earlier, sequence=sequence, start=EMPTY, marks=[], awaited=0)

    def begin(self) -> None:
        """`max_time` counts from here, as the wait for a turn is no part of it."""
        self.started = time.perf_counter()
        for clock in self.sampler.clocks:
            clock.initial_timestamp = time.time()

    def record(self, new: NewToken) -> None:
        if self.hidden_layers and (hidden := self.sequence.hidden):
            new = new._replace(hidden=hidden.of(self.hidden_layers))
        with _ending:
            if not self.reason:
                self.generated.append(new)
        self.noise.pop(len(self.generated) - 1, None)
        if self.on_change:
            self.on_change(self)

    def end(self, reason: Reason, error: BaseException | None = None) -> None:
        if error is not None:
            traceback.clear_frames(error.__traceback__)  # or it would keep the failed forward's tensors
        with _ending:
            if not self.reason:
                self.error, self._cut_short = error, reason
        if self.on_change:
            self.on_change(self)

    def set_aside(self) -> None:
        self.sequence, self.is_private = self.start, self.start is not EMPTY
        if self.drafter is not None:
            self.drafter.sequence, self.drafter.trail = EMPTY, ()

    def release(self) -> None:
        """Once it has ended. Only its results stay."""
        self.sequence, self.start = self.sequence if self.keeps_sequence else EMPTY, EMPTY
        self.hashes, self.drafter, self.noise = None, None, {}
        for name in ("prompt", "_row", "sampler"):
            vars(self).pop(name, None)


def engine_for(engine: Engine, jobs: Iterable[Job]) -> Engine:
    """One that keeps the hidden states that any of them asks for."""
    layers = {layer for job in jobs for layer in job.hidden_layers}
    return replace(engine, hidden_layers=tuple(sorted(layers))) if layers else engine


def feed_jobs(
    engine: Engine, goals: dict[Job, int], most_guessed: int = 0, drafts: dict[Job, list[int]] | None = None
) -> None:
    """Bring jobs to these lengths. If a forward fails, those that have had their own keep the result."""
    jobs = [job for job, goal in goals.items() if job.sequence.length < goal]
    for places in engine.apart([job.row for job in jobs]):
        group = [jobs[place] for place in places]
        rows, own = [job.row for job in group], {place: goals[job] for place, job in enumerate(group)}
        drafted = {place: drafts[job] for place, job in enumerate(group)} if drafts else None
        sequences = [job.sequence for job in group]
        longer = engine_for(engine, group).extend(rows, sequences, own, drafts=drafted, most_guessed=most_guessed)
        for job, sequence in zip(group, longer, strict=True):
            job.take(sequence, job.sequence.length)
