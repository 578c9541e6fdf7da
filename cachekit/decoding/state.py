"""The hand-off between prefill and a decode loop."""

import copy
import os
from contextlib import nullcontext
from typing import Any

import torch
from transformers import GenerationConfig

from cachekit.decoding import files
from cachekit.decoding.changes import Changes
from cachekit.decoding.inputs import longer_prompt
from cachekit.decoding.media import refusing_mismatch
from cachekit.decoding.prompt import Prompt, as_tensor, checked_tokens
from cachekit.decoding.rewind import rewind
from cachekit.decoding.timeline import Timeline
from cachekit.errors import CacheError, whole_number
from cachekit.layers.base import Rows, repeated_rows, row_list
from cachekit.layers.cache import Cache
from cachekit.layers.encoder_decoder import EncoderDecoderCache, outer


class DecodeState:
    """Tokens, their cache, and the prediction after them. Made by `prefill` or `load`.

    A call that fails or is interrupted leaves the state as it was.
    """

    def __init__(
        self,
        timeline: Timeline,
        options: GenerationConfig,
        finished: torch.Tensor | None = None,
        messages: list[dict[str, str]] | None = None,
    ) -> None:
        self._messages = messages  # the command line's conversation, which is saved along
        self._timeline, self._options = timeline, options
        self._finished = timeline.prompt.mask.new_zeros(timeline.prompt.rows) if finished is None else finished
        self._changes = Changes(timeline)
        self._after_prompt = True  # the tokens end with a prompt, a place that callers come back to

    def __repr__(self) -> str:
        return f"DecodeState({self._timeline.prompt.rows} x {self.length} tokens)"

    def __deepcopy__(self, memo: dict[int, Any]) -> "DecodeState":
        return self.fork()

    @property
    def tokens(self) -> torch.Tensor:
        """`[batch, length]`. Positions given as embeddings hold -1."""
        return self._timeline.prompt.tokens.to(self._timeline.runner.device, copy=True)

    @property
    def attention_mask(self) -> torch.Tensor:
        """`[batch, length]`: 1 for a token, 0 for padding."""
        return self._timeline.prompt.mask.to(self._timeline.runner.device, torch.long)

    @property
    def finished(self) -> torch.Tensor:
        """`[batch]`: the rows that `decode` has stopped, other than for length or time."""
        return self._finished.to(self._timeline.runner.device, copy=True)

    @property
    def length(self) -> int:
        return self._timeline.prompt.length

    @property
    def logits(self) -> torch.Tensor:
        """`[batch, vocab]`: each row's prediction after its last real token."""
        return self._live().logits()

    @property
    def cache(self) -> Cache | EncoderDecoderCache:
        """Holds all of `tokens`, with each row's padding moved to its left."""
        self._live().settle()
        return outer(self._timeline.cache)

    def step(self, tokens: torch.Tensor) -> None:
        """Feed one token, `[batch]`, to each row."""
        tokens = as_tensor("tokens", tokens)
        if tokens.ndim != 1:
            raise CacheError(f"step takes one token a row, [batch], not {list(tokens.shape)}. For more, use extend.")
        timeline = self._live()
        new = checked_tokens(tokens[:, None], None, timeline.profile.vocab, timeline.prompt.rows)
        self._feed(timeline.prompt.append(*new), is_prompt=False)

    def extend(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **media: Any) -> None:
        """Feed `[batch, new]`, padded on either side. The mask and any images or audio are those of the new tokens."""
        timeline = self._live()
        prompt = longer_prompt(timeline.profile, timeline.prompt, input_ids, attention_mask, media)
        with refusing_mismatch(warm=True) if len(prompt.media) > len(timeline.prompt.media) else nullcontext():
            self._feed(prompt, is_prompt=True)

    def rewind(self, length: int) -> None:
        """Go back to the first `length` columns."""
        timeline, length = self._live(), whole_number("length", length)
        if length > self.length:
            raise CacheError(f"Cannot rewind to {length} tokens: the state has {self.length}.")
        untouched = ~timeline.prompt.mask[:, length:].any(1)
        rewind(timeline, length)
        self._finished = self._finished & untouched
        self._after_prompt = True
        self._changes.after_rewind(timeline)

    def select(self, rows: Rows) -> None:
        """Keep these rows, in this order. A row may be named more than once."""
        chosen = row_list(rows, self._timeline.prompt.rows)
        self._live().select(chosen)
        self._finished = self._finished[chosen]

    def fork(self, n: int = 1) -> "DecodeState":
        """An independent state in which each row stands `n` times in a row."""
        rows = repeated_rows(self._timeline.prompt.rows, n)
        timeline, twin = self._live().fork(), copy.copy(self)
        twin._timeline, twin._changes = timeline, copy.copy(self._changes)
        if n > 1:
            twin.select(rows)
        return twin

    def generate(self, **kwargs: Any) -> Any:
        """Run `model.generate`, with any of its strategies, on a fork."""
        from cachekit.integration.patch import generate_from  # the patch is built on states

        return generate_from(self.fork()._timeline, self._options, kwargs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state to one safetensors file, atomically."""
        files.write(path, self._live(), self._options, self._finished, self._messages)

    def _live(self, sample_weights: bool = True) -> Timeline:
        self._timeline.check_untouched()
        self._changes.notice(self._timeline, sample_weights)
        return self._timeline

    def _feed(self, prompt: Prompt, is_prompt: bool) -> None:
        timeline = self._timeline
        fed = prompt.mask[:, self.length :].any(1)
        if is_prompt or self._after_prompt:
            timeline.check_fits(prompt)
            self._mark()
        timeline.feed(prompt)
        self._finished, self._after_prompt = self._finished & ~fed, is_prompt

    def _mark(self) -> None:
        timeline = self._timeline
        if timeline.cache.plan._forgets:
            timeline.feed()
            if timeline.cache._can_realign:
                timeline.resume()
            timeline.mark()


def load(path: str | os.PathLike[str], model: Any) -> DecodeState:
    """Read a state that `DecodeState.save` wrote with the same model and weights."""
    return DecodeState(*files.read(path, model))
