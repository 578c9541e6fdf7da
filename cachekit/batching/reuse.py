"""Where a request's prompt comes from, other than a forward: other requests, and the caller's store."""

import warnings
from collections.abc import Collection

from cachekit.batching.common import CommonPrefixes
from cachekit.batching.job import Job
from cachekit.engine.engine import Engine
from cachekit.engine.regime import regime_of
from cachekit.errors import CacheError
from cachekit.model.identity import Identity, has_other_code
from cachekit.store.prefixes import Key, Prefixes, marks_for


class Reuse:
    """It also notices when the model changes, as keys from before that must serve no other request."""

    def __init__(self, engine: Engine, store: Prefixes | None, running: Collection[Job]) -> None:
        self.profile, self.cache, self.store, self.running = engine.profile, engine.cache, store, running
        self.shares = True  # among requests
        self.common = CommonPrefixes(self.profile)
        self.caller_has_run = True  # since the weights were last read, so they may have been written in any way
        self._identity: Identity | None = None
        self._key: Key | None = None
        self._warned = False
        self._rounds = 0

    def arrive(self, job: Job) -> None:
        self.caller_has_run = True
        if self.shares and not job.is_private:
            # Between two rounds the caller may change what a hook does, unseen. Only a scope says that they have not.
            may_differ = job.version and job.version.foreign and job.scope is None
            job.group = job.scope, job.adapter, self._rounds if may_differ else None
            self.common.join(job)

    def check_model(self, before_sharing: bool = False) -> None:
        """Call before each round. Reading every weight takes as long as a step, so that is only `before_sharing`."""
        self._rounds += not before_sharing
        old, reads = self._identity, self._identity is None or (before_sharing and self.caller_has_run)
        self._identity = now = self.profile.watch.identify(None if reads else old, can_wait=False)
        self.caller_has_run &= not reads
        if was_switched := self.profile.watch.was_switched:  # that spoils the last round's keys, and no later ones
            self.profile.watch.was_switched = False
            self._identity = now = self.profile.watch.identify()
        if old is None or old != now or old.has_other_code(now) or was_switched:
            self.common.drop()
            holders = [job for job in self.running if job.sequence.length or job.generated]
            for job in holders:
                job.is_private = True
            self._key = self.store.key(self.profile, self.cache, now, None) if self.store else None
            if old is not None and not old.made_as(now) and not all(_is_unmoved(job, old, now) for job in holders):
                self._warn(old.difference(now) or "hooks")

    def why_not_started(self, job: Job) -> CacheError | None:
        """A request must run as the caller had set the model up when they added it."""
        then, now = job.version, self.profile.watch.latest
        if job.started is not None or then is None or then is now:
            return None
        # If its adapter is the active one both then and now, any difference lies in that adapter.
        is_active = job.adapter and job.adapter.was_active and job.adapter.names == self.profile.adapters.active
        has_its_adapter = then.adapter == now.adapter or (job.adapter and not is_active and then.scales == now.scales)
        if has_its_adapter and not (has_other_code(then, now) or self.profile.watch.has_other_strays(then)):
            return None
        return CacheError(
            f"The model's {'adapter' if then.adapter != now.adapter else 'hooks'} changed between this request's add "
            "and its turn. Add it again, and let requests finish before such a change."
        )

    def _warn(self, what: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"The model's {what} changed while requests were unfinished, and those keep their old keys or encoder "
                "output. Let them finish first for what one model would compute.",
                stacklevel=1,
            )

    def key(self, job: Job) -> Key | None:
        """For the store, if that may serve the job."""
        if self.store is None or self._key is None or job.is_private:
            return None
        if job.adapter and job.adapter.was_active and job.adapter.names != self.profile.adapters.active:
            return None  # the key names the adapter that is active now
        return None if self.store.why_unusable(self.profile, 1, job.scope) else self._key._replace(scope=job.scope)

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
        assert self._identity is not None
        what = job.maker and job.maker.difference(self._identity)
        if what and job.maker and not _is_unmoved(job, job.maker, self._identity):
            self._warn(what)
        if job.started is None:
            if stored is not None and self.store is not None:
                self.store.count(stored)
            job.begin()
        job.maker = job.maker or self._identity  # so that one which is set aside is warned of too

    def keep(self, job: Job) -> None:
        """Put what it holds in the store."""
        if self.key(job):
            self.check_model(before_sharing=True)
        if self.store is not None and (key := self.key(job)):
            self.store.keep_row(self.profile, job.row, job.sequence, key)


def _is_unmoved(job: Job, old: Identity, now: Identity) -> bool:
    """A job that has an adapter of its own does not mind which is active."""
    return job.adapter is not None and old.is_only_switched(now)
