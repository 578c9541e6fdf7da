"""What a live state does when its model changes: weights, adapters, hooks or a replaced forward."""

import warnings

from cachekit.decoding.timeline import Timeline
from cachekit.model.foreign import Foreign
from cachekit.model.watch import Frozen


class Changes:
    def __init__(self, timeline: Timeline) -> None:
        timeline.profile.watch.read()
        self._seen = Frozen(timeline.profile.watch)
        # From each of these columns on, the tokens were fed beside that foreign code.
        self._foreign: tuple[tuple[int, tuple[Foreign, ...]], ...] = ((0, self._seen.reading.foreign),)
        self._warned = False

    @property
    def can_wait(self) -> bool:
        """Whether tokens may be left unfed, as they can still be fed through the model as it is now."""
        return self._seen.can_run

    def notice(self, timeline: Timeline, sample_weights: bool) -> None:
        watch, seen = timeline.profile.watch, self._seen
        now = watch.read()
        other_weights = now.weights != seen.reading.weights or (sample_weights and watch.sample() != seen.sample)
        other_code = now.structure != seen.reading.structure
        if not (other_weights or other_code):
            return
        if other_code and seen.can_run and timeline.ledger.fed < timeline.prompt.length:
            timeline.feed_as(seen.model())
        self._seen = Frozen(watch)
        if now.foreign != seen.reading.foreign:
            self._foreign += ((timeline.prompt.length, now.foreign),)
        if other_weights:
            self._warn("The model's weights or adapter changed after this state was made, and it keeps its old keys.")

    def after_rewind(self, timeline: Timeline) -> None:
        length, now = timeline.prompt.length, self._seen.reading.foreign
        kept = [(start, foreign) for start, foreign in self._foreign if start < length]
        stops = [*(start for start, _ in kept[1:]), length]
        again = {
            foreign
            for (start, foreign), stop in zip(kept, stops, strict=True)
            if max(start, timeline.ledger.fed) < stop
        }
        self._foreign = (*kept, (length, now)) if kept[-1][1] != now else tuple(kept)
        if again - {now}:
            self._warn("This rewind computes tokens again, and the model's hooks have changed since they were fed.")
        if not self.can_wait:
            timeline.feed()

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(f"{message} Prefill again for what the model would compute now.", stacklevel=1)
