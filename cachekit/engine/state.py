"""The inside of a `DecodeState`. A decode step begins at `InnerState.append`."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import replace

import torch
from transformers import GenerationConfig

from cachekit.engine.compression import check_share, compressed
from cachekit.engine.engine import Engine
from cachekit.engine.reread import Rereading
from cachekit.engine.resume import rewound
from cachekit.engine.rolling import rolled
from cachekit.errors import CacheError
from cachekit.hf.contents import Contents
from cachekit.memory.sequence import Sequence
from cachekit.model.foreign import Foreign
from cachekit.model.frozen import Frozen
from cachekit.model.identity import Identity
from cachekit.prompts.checks import check_fits
from cachekit.prompts.prompt import Prompt, rows_of

# Gives a longer prompt, and the rows that have finished. It may wait for the device, so it is called as late as can be.
NextPrompt = Callable[[], tuple[Prompt, torch.Tensor | None]]


class InnerState:
    """An engine, whose cache's contents are this state's for as long as they name it as their owner.

    `Contents` are a prompt and what has been computed of each row, logits included. Every change is a `commit` of new
    ones, and if that fails the old ones stay. They may have tokens that no forward has seen yet, until `completed`.
    When the model changes, the state goes on with its old keys, after one warning.
    """

    def __init__(self, engine: Engine, options: GenerationConfig, compute: Callable[[], Contents]) -> None:
        self.engine, self.cache, self.options = engine, engine.cache, options
        self.messages: list[dict[str, str]] | None = None  # the command line's conversation, which is saved along
        self._owner = object()
        identity = self._keep_tokens(self.cache.core.commit(lambda: replace(compute(), owner=self._owner))).identity
        assert identity is not None
        self._identity, self._frozen = identity, Frozen(engine.profile.watch)  # the model as the state last saw it
        # From each of these columns on, the tokens were fed beside that foreign code.
        self._foreign: tuple[tuple[int, tuple[Foreign, ...]], ...] = ((0, identity.version.foreign),)
        self._behind: tuple[Sequence, ...] | None = None  # the sequences before the last tokens, if those ran ahead
        self._warned = False

    @property
    def last(self) -> Contents:
        """The latest contents, unchecked. Once a caller has written to the cache, they have only their tokens."""
        if (known := self.cache.core.last_known) is not None and known.owner is self._owner:
            return known
        return Contents(self._tokens[0], (), self._identity, finished=self._tokens[1])

    def contents(self, can_wait: bool = True) -> Contents:
        """Checked: the cache must still be this state's. `can_wait` is for the device, as in `Watch.identify`."""
        if (contents := self.cache.core.contents) is None or contents.owner is not self._owner:
            raise CacheError(
                "This state's cache was changed from outside, so the state no longer knows what it holds. "
                "Lend out state.fork().cache instead, or prefill again."
            )
        now = self.engine.profile.watch.identify(self._identity, can_wait)
        return contents if now is self._identity else self._follow_the_model(contents, now)

    def completed(self, can_wait: bool = True) -> Contents:
        """The contents with every token fed, so that they have logits."""
        contents = self.contents(can_wait)
        self._behind = None  # what has been seen stays
        return self.commit(lambda: self.engine.complete(contents)) if self.engine.lacks(contents) else contents

    def append(
        self,
        old: Contents,
        next_prompt: NextPrompt,
        from_caller: bool = False,
        lazy: bool = False,
        arriving: torch.Tensor | None = None,
    ) -> None:
        """Go on from `old` to the prompt that `next_prompt` gives, and replace the cache's contents with the result.

        The new tokens are more text `from_caller`, or else were generated. If `lazy`, they may stay unfed until their
        logits are asked for. Tokens that are `arriving` from the device are fed before `next_prompt` waits for them.
        """
        self._keep_tokens(self.cache.core.commit(self._longer, old, next_prompt, from_caller, lazy, arriving))

    def _longer(
        self, old: Contents, next_prompt: NextPrompt, from_caller: bool, lazy: bool, arriving: torch.Tensor | None
    ) -> Contents:
        engine, plan, forwards = self.engine, self.cache.plan, self.cache.core.forwards
        ahead = None
        if arriving is not None and engine.can_run_ahead and not old.ends_with_prompt:
            going = [row for row, stopped in enumerate(old.stopped.tolist()) if not stopped]
            ahead = engine.run_ahead(rows_of(old.prompt), old.sequences, arriving, going, old.prompt)
        prompt, finished = next_prompt()
        self._behind = None if ahead is None else old.sequences
        if (from_caller or old.ends_with_prompt) and plan.forgets:
            # Callers rewind to where a prompt begins or ends, and these layers cannot go back by themselves.
            check_fits(engine.profile, plan, prompt)
            old = engine.complete(old).checkpointed()
        longer = old.longer(prompt, finished, from_caller)
        if plan.sizing.limit is not None:
            plan.sizing.check(prompt.length)
            longer = rolled(engine.profile, plan.sizing, longer)
        # Tokens may wait only if they can later be fed through the model as it is now.
        if ahead is not None or not (lazy and self._frozen.can_run):
            longer = engine.complete(longer, ahead=ahead)
        if longer.prompt.length < prompt.length:
            self._after_roll()
        return self._owned(longer, forwards)

    def rewind(self, length: int) -> None:
        if length > (contents := self.contents()).prompt.length:
            raise CacheError(f"Cannot rewind to {length} tokens: the state has {contents.prompt.length}.")
        finished = contents.stopped & ~contents.prompt.mask[:, length:].any(1)
        shorter = replace(rewound(self.engine, contents, length), finished=finished, ends_with_prompt=True)
        self.commit(lambda: shorter if self._frozen.can_run else self.engine.complete(shorter))
        self._after_rewind(shorter)

    def compress(self, keep: float, rereading: Rereading) -> None:
        check_share(keep)
        smaller = compressed(self.engine, self.completed(), keep, rereading)
        self.cache.core.reserve(self.commit(lambda: smaller))

    def fork(self, rows: list[int]) -> "InnerState":
        contents, twin = self.completed(), copy.copy(self)
        self.cache.core.check_rows(len(rows))
        twin.cache = copy.deepcopy(self.cache)
        twin.cache.core.is_lent, twin.cache.core.pager.extent = False, None
        twin.engine = replace(self.engine, cache=twin.cache)
        twin.commit(lambda: contents.select(rows))
        return twin

    def commit(self, compute: Callable[[], Contents]) -> Contents:
        self._behind, forwards = None, self.cache.core.forwards
        return self._keep_tokens(self.cache.core.commit(lambda: self._owned(compute(), forwards)))

    def _owned(self, contents: Contents, forwards: int) -> Contents:
        """With this state as their owner, and the present model among their makers if it has run since `forwards`."""
        if self.cache.core.forwards != forwards:
            contents = contents.made_also_by(self._identity)
            if contents.identity is not None and contents.identity.mixed:
                self._identity = contents.identity  # no weight needs to be read again
                self._warn_of(contents.identity.mixed)
        return contents if contents.owner is self._owner else replace(contents, owner=self._owner)

    def _keep_tokens(self, contents: Contents) -> Contents:
        """For `last`, should a caller write to the cache."""
        self._tokens = contents.prompt, contents.finished
        return contents

    # When the model changes.

    def _follow_the_model(self, contents: Contents, now: Identity) -> Contents:
        old, commit = self._identity, self.cache.core.commit
        other_code = now.version.structure != old.version.structure
        if self._behind is not None and not other_code and old.difference(now):
            # As where they would have waited, these tokens meet the new weights.
            unfed, self._behind = replace(contents, sequences=self._behind), None
            contents = commit(lambda: unfed)
        if other_code and self._frozen.can_run and any(contents.missing):
            # The twin shares the weights.
            twin, maker = replace(self.engine, call=self._frozen.model(), stepper=None), replace(old, data=now.data)
            contents = commit(lambda: twin.complete(contents).made_also_by(maker))
        if other_code or now.version.numbers != old.version.numbers:
            self._frozen = Frozen(self.engine.profile.watch)
        self._identity = now
        if now.version.foreign != old.version.foreign:
            self._foreign += ((contents.prompt.length, now.version.foreign),)
        assert contents.identity is not None
        if (what := contents.identity.difference(now)) != "autocast":  # a state may be read outside of that block
            self._warn_of(what)
        return contents

    def _after_rewind(self, contents: Contents) -> None:
        length, now = contents.prompt.length, self._identity.version.foreign
        kept = [(start, foreign) for start, foreign in self._foreign if start < length]
        stops, held = [*(start for start, _ in kept[1:]), length], length - max(contents.missing)
        again = {foreign for (start, foreign), stop in zip(kept, stops, strict=True) if max(start, held) < stop}
        self._foreign = (*kept, (length, now)) if kept[-1][1] != now else tuple(kept)
        if again - {now}:
            self._warn("This rewind computes tokens again, and the model's hooks have changed since they were fed.")

    def _after_roll(self) -> None:
        now = self._identity.version.foreign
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
