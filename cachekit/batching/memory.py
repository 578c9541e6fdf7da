"""How much memory requests may take, and how much a forward will add."""

import time
from bisect import bisect_right
from collections.abc import Collection, Iterable
from dataclasses import replace
from math import inf

import torch

from cachekit.batching.common import CommonPrefixes
from cachekit.batching.job import Job
from cachekit.engine.engine import Engine
from cachekit.errors import CacheError
from cachekit.formatting import format_bytes
from cachekit.graphs.limits import padded_rows
from cachekit.memory.allocation import device_memory, free_memory
from cachekit.memory.group import PACKED_BY_LAYER
from cachekit.memory.sequence import Sequence, bytes_held
from cachekit.plan.paging import Paging
from cachekit.plan.plan import CachePlan
from cachekit.prompts.prompt import Row

_FRESH = 0.1  # seconds for which a reading of the free memory is trusted
_LEAST_CHUNK = 16  # tokens
_ENDLESS = 1 << 24  # tokens


class Sizes:
    """Bytes of a row, going by one that the model has really made. `row` is the one that `held` is of."""

    def __init__(self, held: Sequence, row: Row, is_stock: bool) -> None:
        self.layouts = [track.layout for track in held.tracks.values()]
        state, cross = (own.batch_state.nbytes / own.batch_state.rows if own else 0 for own in (held.state, held.cross))
        self.state: float = 0 if is_stock else state
        self.stock_token: float = state / held.columns if is_stock else 0
        self.cross_token = cross / max(_encoded(row), 1)

    def parts(self, row: Row, length: int) -> float:
        """What is not paged, and so is made anew by a forward."""
        return self.state + self.stock_token * length + self.cross_token * _encoded(row)

    def growth(self, row: Row, length: int, new: int) -> float:
        """The most that feeding `new` tokens adds. What the row held stays until that has worked."""
        pages = sum(layout.layers * _new_pages(layout.paging, length, new) for layout in self.layouts)
        return pages + self.parts(row, length + new) * min(new, 2)


def _encoded(row: Row) -> int:
    return row.prompt.source.hidden.shape[1] if row.prompt.source else 0


def _new_pages(paging: Paging, length: int, new: int) -> int:
    shapes = paging.shapes
    size, page = shapes["exact"].tokens, shapes["exact"].layer_bytes
    touched = (new + size - 2) // size + 1  # the row's last page may have to be copied
    if paging.packing:
        touched = min(touched, (PACKED_BY_LAYER + 2 * paging.packing.exact_slots) // size + 2)
        blocks = new // paging.packing.block + 2 if length + new >= paging.packing.block else 0
        return touched * page + blocks * shapes["blocks"].layer_bytes + shapes["sinks"].layer_bytes
    return min(touched * page, 2 * paging.row_bytes(length + new))  # a window makes no page that it would drop


class Budget:
    """`max_bytes`, or else a `share` of what the jobs hold and what the device has free.

    With `reserves`, a job runs only once there is room for all the tokens that it may make.
    """

    def __init__(self, engine: Engine, max_bytes: float | None, reserves: bool = False) -> None:
        self.engine, self.plan, self.reserves = engine, engine.cache.plan, reserves
        self.device = torch.device("cpu") if self.plan.sizing.offloaded else engine.device
        # The rest is for activations. A CPU's memory is everyone else's too.
        self.share = 0.6 if self.device.type in ("cpu", "mps") else 0.8
        self.limit_to(max_bytes)
        self.held_at_most = 0.0  # counting takes a walk over all pages, so it is done only near the limit
        self._sizes: Sizes | None = None
        self._widest = 0.0  # the most that a running job holds besides pages

    def limit_to(self, max_bytes: float | None) -> None:
        self.max_bytes, self.limit, self._read_at = max_bytes, inf if max_bytes is None else max_bytes, -inf

    @property
    def _room(self) -> float:
        """For a request that runs alone."""
        return device_memory(self.device) if self.max_bytes is None else self.max_bytes

    def longest(self) -> int:
        """The most tokens that `check_fits` allows a request with no encoder and no draft model."""
        lengths = range(1, (self.plan.sizing.limit or _ENDLESS) + 1)
        longest = bisect_right(lengths, self._room, key=lambda length: _planned(self.plan, length, 0))
        return _ENDLESS if self.plan.sizing.rolls and longest == len(lengths) else longest

    def held(self, jobs: Collection[Job], others: Iterable[Sequence]) -> int:
        drafts = [drafter.sequence for job in jobs if (drafter := job.drafter)]
        return bytes_held([*(job.sequence for job in jobs), *drafts, *others])

    def check_fits(self, job: Job) -> None:
        """Going by the plan, as nothing may have been computed yet."""
        length = self.plan.sizing.held(job.prompt.total + job.sampler.max_new_tokens)
        self.plan.sizing.check(length)
        plans = [self.plan, *([job.drafter.model.engine.cache.plan] if job.drafter and job.drafter.model else [])]
        limit = self._room
        if sum(plan.nbytes_at_most(1, length) for plan in plans) < limit and self.max_bytes is None:
            return
        nbytes = sum(_planned(plan, length, _encoded(job.prompt)) for plan in plans)
        if small := job.start.compressed:
            nbytes -= _planned(self.plan, small.length, 0) - bytes_held([small])
        if nbytes > limit:
            room = f"{self.device} has" if self.max_bytes is None else "max_bytes is"
            raise CacheError(
                f"This request may reach {length} tokens, which take {format_bytes(nbytes)}, and {room} "
                f"{format_bytes(int(limit))}. Lower max_new_tokens, shorten the prompt, or allow more memory."
            )

    def learn(self, jobs: Iterable[Job]) -> None:
        """Until some job holds a row, sizes are unknown, and so one job runs alone."""
        for job in jobs:
            if self._sizes is None and job.sequence.length:
                self._sizes = Sizes(job.sequence, job.prompt, self.plan.has_stock_layers)

    def spare(self, jobs: Collection[Job], common: CommonPrefixes, drafts: int = 0) -> float:
        """What is left once these jobs have all that they need to make their next tokens, with up to `drafts` each."""
        if self.max_bytes == inf:
            return inf
        need = sum(self._need(job, drafts) for job in jobs)
        self._widest = max(map(self._unpaged, jobs), default=0)
        need += self._fillers(len(jobs))
        is_stale = self.max_bytes is None and time.monotonic() - self._read_at > _FRESH
        if is_stale or self.limit < self.held_at_most + need:
            self.held_at_most = self.held(jobs, common.sequences)
        if is_stale:
            self.limit, self._read_at = self.share * (self.held_at_most + free_memory(self.device)), time.monotonic()
        self.held_at_most += need
        return self.limit - self.held_at_most

    def spare_with(self, job: Job, spare: float, running: Collection[Job], common: CommonPrefixes) -> float:
        """With one more job, where `spare` was left without it. Drops the prefixes of others to make room."""
        if self.max_bytes == inf:
            return inf
        more = self._need(job) + bytes_held([job.sequence])
        self.held_at_most += more
        self._widest = max(self._widest, self._unpaged(job))
        if spare >= more + self._fillers(len(running) + 1):
            return spare - more
        if (spare := self.spare(jobs := [*running, job], common)) < 0:
            common.drop(but_for=jobs)
            spare = self.spare(jobs, common)
        if spare < 0 and not running:
            common.drop()
        return spare

    def longest_draft(self, jobs: Collection[Job], common: CommonPrefixes) -> int:
        """Drafts and guesses get what room is left, and so never keep a request from running."""
        count = max((min(self._most_ahead(job, len(jobs)), job.remaining - 1) for job in jobs), default=0)
        while count > 0 and self.spare(jobs, common, count) < 0:
            count //= 2
        return count

    def _most_ahead(self, job: Job, rows: int = 1) -> int:
        return job.drafter.count if job.drafter else self.engine.lookahead.most_guessed(self.engine, rows)

    def longest_chunk(self, job: Job, count: int) -> int:
        """For a job that runs alone. A forward holds its tokens exact and whole, until they are packed or dropped."""
        if self.max_bytes is None or not (self.plan.packing or self.plan.widest_window):
            return count
        room, length = self.max_bytes - self.held([job], ()), job.sequence.length
        while count > _LEAST_CHUNK and room < (
            self._sizes.growth(job.prompt, length, min(count, job.total - length))
            if self._sizes
            else self.plan.nbytes_at_most(1, count)
        ):
            count //= 2
        return count

    @property
    def _has_graphs(self) -> bool:
        """Of the kind that needs filler rows, and may run ahead."""
        return self.engine.stepper is not None and not self.engine.stepper.is_native

    def _unpaged(self, job: Job) -> float:
        """What a filler row like this job's would take. Only a graph has such rows."""
        return self._sizes.parts(job.prompt, job.total) if self._sizes and self._has_graphs else 0

    def _fillers(self, rows: int) -> float:
        """The bytes of the rows that a graph adds to a batch of `rows`."""
        return self._widest and 2 * (padded_rows(rows, bool(self.engine.compiling.mode)) - rows) * self._widest

    def _need(self, job: Job, drafts: int = 0) -> float:
        if self._sizes is None:
            return inf
        need, length = 0.0, max(job.sequence.length, job.awaited)
        if job.is_prefilling:  # room for its next step too, or it might be set aside as soon as it is computed
            need, length = self._sizes.growth(job.prompt, length, max(job.total - length, 1)), job.total
        drafts = min(self._most_ahead(job), job.remaining, drafts) if drafts and not job.is_prefilling else 0
        ahead = self.plan.sizing.held(job.total + job.remaining) - job.total
        ahead = ahead if self.reserves else drafts or self._has_graphs
        need += self._sizes.growth(job.prompt, length, max(job.total + ahead - length, 1))
        need += drafts * self._sizes.state  # as it was before each of them
        if job.drafter and (model := job.drafter.model):
            held = job.drafter.sequence.length
            need += model.sizes.growth(job.prompt, held, job.total + drafts - held)
            need += drafts * model.sizes.parts(job.prompt, job.total + drafts)
            # Each of its steps stays, with the pages that a later one has dropped from a window.
            need += model.sizes.growth(job.prompt, job.total, drafts) if drafts else 0
        return need


def _planned(plan: CachePlan, length: int, encoded: int) -> int:
    try:
        cross = encoded * sum(layer.token_bytes for layer in plan.shapes.layers)
        return replace(plan, batch_size=1, length=length).nbytes + cross
    except CacheError:
        return 0  # the model cannot be sized ahead
