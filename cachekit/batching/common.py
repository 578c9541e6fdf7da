"""The prefixes that a batcher's requests have in common. Each is kept for as long as one of them is unfinished."""

from collections.abc import Container, Iterable
from dataclasses import dataclass

import numpy as np

from cachekit.batching.job import Job
from cachekit.engine.chunks import WORTH_A_FORWARD, gains_from_padding
from cachekit.engine.regime import can_stop, regime_of
from cachekit.engine.resume import resumed
from cachekit.engine.tree import Tree
from cachekit.memory.sequence import Sequence, trimmed
from cachekit.model.profile import Profile
from cachekit.prompts.prompt import common_length

_WORTH_ON_AN_ACCELERATOR = 64


@dataclass(frozen=True, eq=False)
class _Kept:
    hashes: np.ndarray
    sequence: Sequence


class CommonPrefixes:
    """A job's hashes are its prompt's, after one number for its group and its rotary regime."""

    def __init__(self, profile: Profile) -> None:
        self.profile, padded = profile, gains_from_padding(profile.device)
        # Where only a scan from the start is fast, or possible, nothing less than a whole prompt is shared.
        whole = profile.traits.cold_scan == "refuse" or (padded and profile.traits.cold_scan)
        self._worth = float("inf") if whole else _WORTH_ON_AN_ACCELERATOR if padded else WORTH_A_FORWARD
        self._wanted: Tree[int] = Tree()  # how many jobs have each prompt
        self._groups: dict[object, list[int]] = {}  # the number of each, and its jobs
        self._count = 0
        self._holders: Tree[dict[Job, None]] = Tree()  # the jobs, by as much of their prompts as they have computed
        self._computed: dict[Job, np.ndarray] = {}  # where each is in that tree
        self.drop()

    @property
    def sequences(self) -> list[Sequence]:
        return [kept.sequence for kept in self._all]

    def join(self, job: Job) -> None:
        self._count += 1
        group = self._groups.setdefault(job.group, [self._count, 0])
        hashes = np.append(2 * group[0] + self.profile.is_long(job.prompt.total), job.prompt.hashes)
        self._wanted.put(hashes, (self._wanted.get(hashes) or 0) + 1)
        job.hashes, group[1] = hashes, group[1] + 1

    def leave(self, job: Job) -> None:
        if (hashes := job.hashes) is None:
            return
        if forks := self.forks(job):  # for those who came too late to ask
            self.offer(job, self._start_for(job, job.sequence, forks[-1]))
        self._forget(job)
        job.hashes = None
        if (count := self._wanted.get(hashes) or 0) > 1:
            self._wanted.put(hashes, count - 1)
        else:
            self._wanted.remove(hashes)
        self._groups[job.group][1] -= 1
        if not self._groups[job.group][1]:
            del self._groups[job.group]
        for kept in self._kept.match(hashes).within:
            if self._wanted.match(kept.hashes).length < len(kept.hashes):
                self._remove(kept)

    def forks(self, job: Job) -> list[int]:
        """The lengths at which other prompts part from this one, where that is worth ending a forward."""
        found, prompt = [0], job.prompt
        regime = regime_of(self.profile, prompt)
        for count, node in self._wanted.path(job.hashes) if job.hashes is not None else ():
            if (length := count - 1) == prompt.total:
                found += [length] * ((node.value or 0) > 1 or (bool(node.children) and length >= self._worth))
            elif length - found[-1] >= self._worth and can_stop(self.profile, prompt, regime, length):
                found.append(length)
        return found[1:]

    def offer(self, job: Job, sequence: Sequence) -> None:
        """Keep a beginning of the job's prompt."""
        if job.hashes is not None and sequence.length and not job.is_private:
            hashes = job.hashes[: sequence.length + 1]
            if self._kept.get(hashes) is None:
                self._kept.put(hashes, kept := _Kept(hashes, trimmed((sequence,), share=1)[0]))
                self._all[kept] = None

    def catch_up(self, job: Job, others: Container[Job] = ()) -> None:
        """Let it go on from what is kept, or from what one of `others` holds, if that is further than it is."""
        if job.hashes is None:
            return
        shared, within, beyond = self._kept.match(job.hashes)
        offers = [(kept.sequence, shared - 1) for kept in (*within[-1:], beyond) if kept]
        offers += self._donor(job.hashes, others) if others else []
        for sequence, length in offers:
            if length > job.sequence.length and (length >= self._worth or length == job.prompt.total):
                job.sequence = max(job.sequence, self._start_for(job, sequence, length), key=lambda own: own.length)
        self.note(job)

    def note(self, job: Job) -> None:
        """Call when it has computed more, so that later jobs can find it without looking at every other."""
        self._forget(job)
        if job.hashes is not None and job.sequence.length:
            hashes = self._computed[job] = job.hashes[: job.sequence.length + 1]
            jobs = self._holders.get(hashes) or {}
            jobs[job] = None
            self._holders.put(hashes, jobs)

    def _forget(self, job: Job) -> None:
        if (hashes := self._computed.get(job)) is not None and (jobs := self._holders.get(hashes)) and job in jobs:
            if len(jobs) == 1:
                self._holders.remove(hashes)
            del jobs[job]
        self._computed.pop(job, None)  # last, so that an interrupt leaves no job in the tree that cannot be found

    def _donor(self, hashes: np.ndarray, running: Container[Job]) -> list[tuple[Sequence, int]]:
        """The sequence of the running job with the longest beginning of `hashes`, if any, and that length."""
        while True:
            _, within, beyond = self._holders.match(hashes)
            if not (jobs := beyond or (within and within[-1])):
                return []
            if (other := next(reversed(jobs))) in running and other.hashes is not None and not other.is_private:
                return [(other.sequence, min(common_length(other.hashes, hashes) - 1, other.sequence.length))]
            self._forget(other)  # it has been set aside, or the model has changed under it
            jobs.pop(other, None)  # even if an interrupt has left it misplaced

    def _start_for(self, job: Job, sequence: Sequence, length: int) -> Sequence:
        return resumed(sequence, job.row, regime_of(self.profile, job.prompt), length).without_checkpoints()

    def drop(self, but_for: Iterable[Job] = ()) -> None:
        """Forget all that is kept, but for the beginnings of these jobs."""
        needed = {
            kept: None for job in but_for if job.hashes is not None for kept in self._kept.match(job.hashes).within
        }
        tree: Tree[_Kept] = Tree()
        for kept in needed:
            tree.put(kept.hashes, kept)
        self._kept: Tree[_Kept] = tree
        self._all: dict[_Kept, None] = needed

    def _remove(self, kept: _Kept) -> None:
        self._kept.remove(kept.hashes)
        self._all.pop(kept, None)
