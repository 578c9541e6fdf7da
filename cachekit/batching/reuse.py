"""Where a request's prompt comes from, other than a forward: other requests, and the caller's store."""

import warnings
from collections.abc import Collection
from typing import Any

from cachekit.batching.common import CommonPrefixes
from cachekit.batching.job import Job
from cachekit.engine.regime import regime_of
from cachekit.engine.runner import Runner
from cachekit.hf.cache import Cache
from cachekit.model.identity import Stamp, settings_of, stamp_of
from cachekit.store.prefixes import Key, Prefixes, marks_for


class Reuse:
    """It also notices when the model changes, as keys from before that must serve no other request."""

    def __init__(self, runner: Runner, cache: Cache, store: Prefixes | None) -> None:
        self.runner, self.profile, self.cache, self.store = runner, runner.profile, cache, store
        self.shares = True  # among requests
        self.common = CommonPrefixes(self.profile)
        self._reading = self.profile.watch.latest
        self._stamp: Stamp | None = None
        self._settings: Any = None
        self._key: Key | None = None
        self._must_read = self._warned = False

    def arrive(self, job: Job, is_idle: bool) -> None:
        if self.shares and not job.is_private:
            self.common.join(job)
        # Reading every weight takes about as long as a step, so it waits until a request could reuse older keys.
        has_peer = job.keys is not None and (is_idle or self.common.has_peer(job))
        self._must_read |= self.store is not None or has_peer

    def check_model(self, running: Collection[Job]) -> None:
        """Call before each round."""
        old, now = self._reading, self.profile.watch.read()
        other_weights = now.weights != old.weights
        changed = other_weights or (now.structure, now.training) != (old.structure, old.training)
        # Rotary frequencies that follow the length are among a module's numbers.
        changed |= self.profile.rope_threshold is None and (now.numbers, now.objects) != (old.numbers, old.objects)
        stamp, settings = self._stamp, self._settings
        if self._must_read or (changed and stamp is not None):
            stamp, settings = stamp_of(self.runner.model), settings_of(self.runner.model)
            other_weights |= self._stamp not in (None, stamp)
            changed |= (stamp, settings) != (self._stamp, self._settings)
        holders = [job for job in running if job.sequence.length] if changed else []
        if changed:
            self.common.drop()
            for job in holders:
                job.is_private = True
            self._key = self.store.key(self.profile, self.cache, stamp) if self.store and stamp else None
        self._reading, self._stamp, self._settings, self._must_read = now, stamp, settings, False
        if holders and other_weights:
            self._warn()

    def _warn(self) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                "The model's weights or adapter changed while requests were unfinished, and those keep their old keys "
                "or encoder output. Let them finish first for what one model would compute.",
                stacklevel=1,
            )

    def key(self, job: Job) -> Key | None:
        """For the store, if that may serve the job."""
        if self.store is None or self._key is None or job.is_private:
            return None
        unvouched = self.profile.foreign and job.scope is None  # whatever scope the stepping thread is in
        return (
            None
            if unvouched or self.store.why_unusable(self.profile, 1, job.scope)
            else self._key._replace(scope=job.scope)
        )

    def start(self, job: Job, running: Collection[Job]) -> int:
        """Give a job that is about to run the longest start that there is. Returns how much of it the store had."""
        stored = 0
        if self.store is not None and (key := self.key(job)):
            found, shared = self.store.find(key, job.row, regime_of(self.profile, job.row))
            job.sequence, job.marks, stored = found.without_checkpoints(), [job.prompt.total], found.length
            job.marks += marks_for(job.prompt, found, shared) if self.cache.plan.forgets else []
        self.common.catch_up(job, running)
        return stored

    def count(self, job: Job, stored: int | None) -> None:
        """Once it runs. `stored` is None where the store will count for itself."""
        if job.started is not None:
            return
        if stored is not None and self.store is not None:
            self.store.count(stored)
        job.begin()
        if job.weights not in (None, self._reading.weights):
            self._warn()

    def keep(self, job: Job) -> None:
        """Put what it holds in the store."""
        if self.store is not None and (key := self.key(job)):
            self.store.keep_row(self.profile, job.row, job.sequence, key)
