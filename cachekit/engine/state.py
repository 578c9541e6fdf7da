"""The inside of a `DecodeState`. A decode step begins at `StateEngine.append`."""

import copy
from collections.abc import Callable
from dataclasses import replace

import torch
from transformers import GenerationConfig

from cachekit.engine.ahead import fed_ahead
from cachekit.engine.changes import Changes
from cachekit.engine.compression import check_share, compressed
from cachekit.engine.feed import checkpointed, fed, needs_feeding
from cachekit.engine.reread import Rereading
from cachekit.engine.rolling import rolled
from cachekit.engine.runner import Runner
from cachekit.errors import CacheError
from cachekit.hf.cache import Cache
from cachekit.hf.contents import Contents
from cachekit.prompts.limits import check_fits
from cachekit.prompts.prompt import Prompt


class StateEngine:
    """A model's runner and a cache. The cache's contents are this state's for as long as they name it as their owner.

    Every change is a `commit` of new contents. Those may have tokens that no forward has seen yet, until `fed`.
    """

    def __init__(
        self, runner: Runner, cache: Cache, options: GenerationConfig, compute: Callable[[], Contents]
    ) -> None:
        self.runner, self.cache, self.options = runner, cache, options
        self.messages: list[dict[str, str]] | None = None  # the command line's conversation, which is saved along
        self._owner = object()
        identity = self._noted(cache.core.commit(lambda: replace(compute(), owner=self._owner))).identity
        assert identity is not None
        self.changes = Changes(runner.profile.watch, identity)

    @property
    def last(self) -> Contents:
        """The latest contents, unchecked. Once a caller has written to the cache, they have only their tokens."""
        known = self.cache.core.last_known
        return known if known is not None and known.owner is self._owner else self._tokens

    def contents(self, can_wait: bool = True) -> Contents:
        """Checked: the cache must still be this state's, and a change to the model is dealt with first."""
        if (contents := self.cache.core.contents) is None or contents.owner is not self._owner:
            raise CacheError(
                "This state's cache was changed from outside, so the state no longer knows what it holds. "
                "Lend out state.fork().cache instead, or prefill again."
            )
        return self.changes.notice(self.runner, self.cache, contents, can_wait)

    def commit(self, compute: Callable[[], Contents]) -> Contents:
        self.changes.behind, forwards = None, self.cache.core.forwards
        return self._noted(self.cache.core.commit(lambda: self._signed(compute(), forwards)))

    def _signed(self, contents: Contents, forwards: int) -> Contents:
        """As this state's, and as the present model's too if the cache has had more than `forwards`."""
        contents = contents if self.cache.core.forwards == forwards else self.changes.signed(contents)
        return contents if contents.owner is self._owner else replace(contents, owner=self._owner)

    def _noted(self, contents: Contents) -> Contents:
        self._tokens = replace(contents, sequences=())
        return contents

    def fed(self, can_wait: bool = True) -> Contents:
        """The contents with every token fed, so that they have logits."""
        contents = self.contents(can_wait)
        self.changes.behind = None  # what has been seen stays
        if needs_feeding(self.runner, contents):
            return self.commit(lambda: fed(self.runner, self.cache, contents))
        return contents

    def append(self, contents: Contents, prompt: Prompt, finished: torch.Tensor, is_prompt: bool, lazy: bool) -> None:
        """Go on to `prompt`, which is the contents' own with more tokens: a caller's text if `is_prompt`.

        If `lazy`, the new tokens may stay unfed until their logits are asked for.
        """
        self.changes.behind = None
        longer = self._noted(self.cache.core.commit(self._longer, contents, prompt, finished, is_prompt, lazy))
        if longer.prompt.length < prompt.length:
            self.changes.after_roll()

    def _longer(self, old: Contents, prompt: Prompt, finished: torch.Tensor, is_prompt: bool, lazy: bool) -> Contents:
        runner, cache, forwards = self.runner, self.cache, self.cache.core.forwards
        if (is_prompt or old.after_prompt) and cache.plan.forgets:
            # Callers rewind to where a prompt begins or ends, and these layers cannot go back by themselves.
            check_fits(runner.profile, cache.plan, prompt)
            old = checkpointed(cache, fed(runner, cache, old))
        cache.plan.sizing.check(prompt.length)
        longer = replace(old, prompt=prompt, finished=finished, after_prompt=is_prompt)
        longer = rolled(runner.profile, cache.plan.sizing, longer)
        return self._signed(longer if lazy and self.changes.can_wait else fed(runner, cache, longer), forwards)

    def append_ahead(
        self, contents: Contents, tokens: torch.Tensor, arrival: Callable[[], tuple[Prompt, torch.Tensor]]
    ) -> None:
        """Feed `tokens`, which are on the device, and only then wait for the longer prompt and its finished rows."""

        def compute() -> Contents:
            longer = fed_ahead(self.runner, self.cache, contents, tokens, ~contents.stopped)
            prompt, finished = arrival()
            return replace(longer, prompt=prompt, finished=finished)

        self.commit(compute)
        self.changes.behind = contents.sequences

    def compress(self, keep: float, rereading: Rereading) -> None:
        check_share(keep)
        smaller = compressed(self.runner, self.cache.plan, self.fed(), keep, rereading)
        self.cache.core.reserve(self.commit(lambda: smaller))

    def fork(self, rows: list[int]) -> "StateEngine":
        contents, twin = self.fed(), copy.copy(self)
        self.cache.core.check_rows(len(rows))
        twin.cache, twin.changes = copy.deepcopy(self.cache), copy.copy(self.changes)
        twin.commit(lambda: contents.select(rows))
        return twin
