"""What a live state does when its model changes: weights, adapters, hooks or a replaced forward."""

import warnings
from dataclasses import replace

from cachekit.engine.feed import fed
from cachekit.engine.runner import Runner
from cachekit.hf.cache import Cache
from cachekit.hf.contents import Contents, Sequence
from cachekit.model.foreign import Foreign
from cachekit.model.watch import Frozen, Watch


class Changes:
    """Compares the model with how the state last saw it."""

    def __init__(self, watch: Watch) -> None:
        watch.read()
        self._seen = Frozen(watch)
        # From each of these columns on, the tokens were fed beside that foreign code.
        self._foreign: tuple[tuple[int, tuple[Foreign, ...]], ...] = ((0, self._seen.reading.foreign),)
        self._warned = False
        # While the last tokens have been fed ahead: the sequences from before that.
        self.behind: tuple[Sequence, ...] | None = None

    @property
    def can_wait(self) -> bool:
        """Whether tokens may be left unfed, as they can still be fed through the model as it is now."""
        return self._seen.can_run

    def notice(self, runner: Runner, cache: Cache, contents: Contents, sample_weights: bool) -> Contents:
        watch, seen = runner.profile.watch, self._seen
        now = watch.read()
        other_weights = now.weights != seen.reading.weights or (sample_weights and watch.sample() != seen.sample)
        other_code = now.structure != seen.reading.structure
        if not (other_weights or other_code):
            return contents
        if self.behind is not None and not other_code:  # as where they would have waited, they meet the new weights
            unfed, self.behind = replace(contents, sequences=self.behind), None
            contents = cache.core.commit(lambda: unfed)
        if other_code and seen.can_run and any(contents.missing):
            contents = cache.core.commit(lambda: fed(runner.through(seen.model()), cache, contents))
        self._seen = Frozen(watch)
        if now.foreign != seen.reading.foreign:
            self._foreign += ((contents.prompt.length, now.foreign),)
        if other_weights:
            self._warn("The model's weights or adapter changed after this state was made, and it keeps its old keys.")
        return contents

    def after_rewind(self, contents: Contents) -> None:
        length, now = contents.prompt.length, self._seen.reading.foreign
        kept = [(start, foreign) for start, foreign in self._foreign if start < length]
        stops, held = [*(start for start, _ in kept[1:]), length], length - max(contents.missing)
        again = {foreign for (start, foreign), stop in zip(kept, stops, strict=True) if max(start, held) < stop}
        self._foreign = (*kept, (length, now)) if kept[-1][1] != now else tuple(kept)
        if again - {now}:
            self._warn("This rewind computes tokens again, and the model's hooks have changed since they were fed.")

    def after_roll(self) -> None:
        now = self._seen.reading.foreign
        if any(foreign != now for _, foreign in self._foreign):
            self._warn("Rolling computes tokens again, and the model's hooks have changed since some were fed.")
        self._foreign = ((0, now),)

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(f"{message} Prefill again for what the model would compute now.", stacklevel=1)
