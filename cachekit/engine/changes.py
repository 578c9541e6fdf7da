"""What a live state does when its model changes: it goes on with its old keys, after one warning."""

import warnings
from dataclasses import replace

from cachekit.engine.feed import fed
from cachekit.engine.runner import Runner
from cachekit.hf.cache import Cache
from cachekit.hf.contents import Contents, Sequence
from cachekit.model.foreign import Foreign
from cachekit.model.frozen import Frozen
from cachekit.model.identity import Identity
from cachekit.model.watch import Watch


class Changes:
    """Compares the model with `identity`, which is how the state last saw it."""

    def __init__(self, watch: Watch, identity: Identity) -> None:
        self.identity, self._frozen = identity, Frozen(watch)
        # From each of these columns on, the tokens were fed beside that foreign code.
        self._foreign: tuple[tuple[int, tuple[Foreign, ...]], ...] = ((0, identity.version.foreign),)
        self._warned = False
        # While the last tokens have been fed ahead: the sequences from before that.
        self.behind: tuple[Sequence, ...] | None = None

    @property
    def can_wait(self) -> bool:
        """Whether tokens may be left unfed, as they can still be fed through the model as it is now."""
        return self._frozen.can_run

    def notice(self, runner: Runner, cache: Cache, contents: Contents, can_wait: bool) -> Contents:
        """`can_wait` is for the device, as in `Watch.identify`."""
        watch, old = runner.profile.watch, self.identity
        if (now := watch.identify(old, can_wait)) is old:
            return contents
        other_code = now.version.structure != old.version.structure
        if self.behind is not None and not other_code and old.difference(now):
            # As where they would have waited, these tokens meet the new weights.
            unfed, self.behind = replace(contents, sequences=self.behind), None
            contents = cache.core.commit(lambda: unfed)
        if other_code and self._frozen.can_run and any(contents.missing):
            # The twin shares the weights.
            twin, maker = replace(runner, call=self._frozen.model(), stepper=None), replace(old, data=now.data)
            contents = cache.core.commit(lambda: fed(twin, cache, contents).made_also_by(maker))
        if other_code or now.version.numbers != old.version.numbers:
            self._frozen = Frozen(watch)
        self.identity = now
        if now.version.foreign != old.version.foreign:
            self._foreign += ((contents.prompt.length, now.version.foreign),)
        assert contents.identity is not None
        if (what := contents.identity.difference(now)) != "autocast":  # a state may be read outside of that block
            self._warn_of(what)
        return contents

    def signed(self, contents: Contents) -> Contents:
        """For contents that the model has just added to."""
        contents = contents.made_also_by(self.identity)
        if contents.identity is not None and contents.identity.mixed:
            self.identity = contents.identity  # no weight needs to be read again
            self._warn_of(contents.identity.mixed)
        return contents

    def after_rewind(self, contents: Contents) -> None:
        length, now = contents.prompt.length, self.identity.version.foreign
        kept = [(start, foreign) for start, foreign in self._foreign if start < length]
        stops, held = [*(start for start, _ in kept[1:]), length], length - max(contents.missing)
        again = {foreign for (start, foreign), stop in zip(kept, stops, strict=True) if max(start, held) < stop}
        self._foreign = (*kept, (length, now)) if kept[-1][1] != now else tuple(kept)
        if again - {now}:
            self._warn("This rewind computes tokens again, and the model's hooks have changed since they were fed.")

    def after_roll(self) -> None:
        now = self.identity.version.foreign
        if any(foreign != now for _, foreign in self._foreign):
            self._warn("Rolling computes tokens again, and the model's hooks have changed since some were fed.")
        self._foreign = ((0, now),)

    def _warn_of(self, what: str | None) -> None:
        if what:
            self._warn(f"The model's {what} changed after this state was made, and it keeps its old keys.")

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(f"{message} Prefill again for what the model would compute now.", stacklevel=1)
