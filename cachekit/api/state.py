"""The hand-off between prefill and a decode loop."""

import os
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from cachekit.engine.feed import fed
from cachekit.engine.fill import check_shown, lined_up
from cachekit.engine.live import Live
from cachekit.engine.reread import Rereading
from cachekit.engine.resume import rewound
from cachekit.engine.scoring import score_rows
from cachekit.errors import CacheError, whole_number
from cachekit.hf.cache import Cache
from cachekit.hf.contents import Contents, trimmed
from cachekit.hf.encoder_decoder import EncoderDecoderCache, outer
from cachekit.hf.layers.base import Rows, repeated_rows, row_list
from cachekit.integration.patch import generate_from
from cachekit.prompts.inputs import longer_prompt
from cachekit.prompts.media import refusing_mismatch
from cachekit.prompts.prompt import Prompt, as_tensor, checked_tokens
from cachekit.store import files


class DecodeState:
    """Tokens, their cache, and the prediction after them. Made by `prefill` or `load`.

    A call that fails or is interrupted leaves the state as it was.
    """

    def __init__(self, live: Live) -> None:
        self.live = live

    def __repr__(self) -> str:
        return f"DecodeState({self.live.last.prompt.rows} x {self.length} tokens)"

    def __deepcopy__(self, memo: dict[int, Any]) -> "DecodeState":
        return self.fork()

    @property
    def tokens(self) -> torch.Tensor:
        """`[batch, length]`. Positions given as embeddings hold -1."""
        return self.live.last.prompt.tokens.to(self.live.runner.device, copy=True)

    @property
    def attention_mask(self) -> torch.Tensor:
        """`[batch, length]`: 1 for a token, 0 for padding."""
        return self.live.last.prompt.mask.to(self.live.runner.device, torch.long)

    @property
    def finished(self) -> torch.Tensor:
        """`[batch]`: the rows that `decode` has stopped, other than for length or time."""
        return self.live.last.stopped.to(self.live.runner.device, copy=True)

    @property
    def length(self) -> int:
        return self.live.last.prompt.length

    @property
    def logits(self) -> torch.Tensor:
        """`[batch, vocab]`: each row's prediction after its last real token, or NaN if it has none."""
        return self.live.fed().logits

    @property
    def cache(self) -> Cache | EncoderDecoderCache:
        """Holds all of `tokens`, with each row's padding moved to its left."""
        live = self.live
        if not live.cache.core.can_show(contents := live.fed()):
            live.commit(lambda: lined_up(live.runner, live.cache, contents))
            check_shown(live.cache)
        return outer(live.cache)

    def step(self, tokens: torch.Tensor) -> None:
        """Feed one token, `[batch]`, to each row."""
        tokens = as_tensor("tokens", tokens)
        if tokens.ndim != 1:
            raise CacheError(f"step takes one token a row, [batch], not {list(tokens.shape)}. For more, use extend.")
        contents = self.live.contents()
        new = checked_tokens(tokens[:, None], None, self.live.runner.profile.vocab, contents.prompt.rows)
        self._append(contents, contents.prompt.append(*new), is_prompt=False)

    def extend(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **media: Any) -> None:
        """Feed `[batch, new]`, padded on either side. The mask and any images or audio are those of the new tokens."""
        contents = self.live.contents()
        prompt = longer_prompt(self.live.runner.profile, contents.prompt, input_ids, attention_mask, media)
        with refusing_mismatch(warm=True) if len(prompt.media) > len(contents.prompt.media) else nullcontext():
            self._append(contents, prompt, is_prompt=True)

    def _append(self, contents: Contents, prompt: Prompt, is_prompt: bool) -> None:
        finished = contents.stopped & ~prompt.mask[:, contents.prompt.length :].any(1)
        self.live.append(contents, prompt, finished, is_prompt, wait=False)

    def rewind(self, length: int) -> None:
        """Go back to the first `length` columns."""
        live, length = self.live, whole_number("length", length)
        contents = live.contents()
        if length > self.length:
            raise CacheError(f"Cannot rewind to {length} tokens: the state has {self.length}.")
        finished = contents.stopped & ~contents.prompt.mask[:, length:].any(1)
        shorter = replace(rewound(live.runner, contents, length), finished=finished, after_prompt=True)
        live.commit(lambda: shorter if live.changes.can_wait else fed(live.runner, live.cache, shorter))
        live.changes.after_rewind(shorter)

    def select(self, rows: Rows) -> None:
        """Keep these rows, in this order. A row may be named more than once."""
        chosen = row_list(rows, self.live.last.prompt.rows)
        contents = self.live.contents().select(chosen)
        if not any(contents.prompt.totals):
            raise CacheError("None of these rows has a token. Keep one that does, or extend them first.")
        self.live.cache.core.check_rows(len(chosen))
        fewer = len(chosen) < self.live.last.prompt.rows
        contents = self.live.commit(lambda: replace(contents, sequences=trimmed(contents.sequences)))
        if fewer and self.live.cache.core.pager.spare.pages:  # give back what the others had reserved
            self.live.cache.core.reserve(contents)

    def fork(self, n: int = 1) -> "DecodeState":
        """An independent state in which each row stands `n` times in a row. It shares their pages."""
        return DecodeState(self.live.fork(repeated_rows(self.live.last.prompt.rows, n)))

    def generate(self, **kwargs: Any) -> Any:
        """Run `model.generate`, with any of its strategies, on a fork."""
        twin = self.fork().live
        return generate_from(twin.runner, twin.cache, twin.options, kwargs)

    def score(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None) -> torch.Tensor:
        """The log-probabilities of the continuations `[batch, new]`, with 0 at padding. The state does not change.

        A state of one row takes any number of them.
        """
        live, prompt = self.live, self.live.last.prompt
        rows = prompt.rows if prompt.rows > 1 else None
        tokens, mask = checked_tokens(input_ids, attention_mask, live.runner.profile.vocab, rows)
        live.cache.plan.sizing.check(prompt.length + tokens.shape[1])
        return score_rows(live.runner, live.cache.plan, live.fed(), tokens, mask)

    def compress(self, keep: float, *, tokenizer: Any = None) -> None:
        """Keep that share of the keys and values in layers that hold every token, and free the rest. It is lossy.

        The model repeats the text, and what it then attends to most stays. With a `tokenizer` it is asked to.
        """
        self.live.compress(keep, Rereading(tokenizer))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state to one safetensors file, atomically."""
        live = self.live
        files.write(path, files.Saved(live.runner, live.cache, live.fed(), live.options, live.messages))


def load(path: str | os.PathLike[str], model: Any) -> DecodeState:
    """Read a state that `DecodeState.save` wrote with the same model and weights."""
    saved = files.read(path, model)
    live = Live(saved.runner, saved.cache, saved.options, lambda: saved.contents)
    live.messages = saved.messages
    return DecodeState(live)
