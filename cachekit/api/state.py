"""The hand-off between prefill and a decode loop."""

import os
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from cachekit.engine.feed import fed
from cachekit.engine.fill import check_shown, lined_up
from cachekit.engine.reread import Rereading
from cachekit.engine.resume import rewound
from cachekit.engine.scoring import score_rows
from cachekit.engine.state import StateEngine
from cachekit.errors import CacheError, whole_number
from cachekit.hf.cache import Cache
from cachekit.hf.contents import trimmed
from cachekit.hf.encoder_decoder import EncoderDecoderCache, outer
from cachekit.hf.layers.base import Rows, repeated_rows, row_list
from cachekit.integration.patch import generate_from
from cachekit.prompts.inputs import longer_prompt
from cachekit.prompts.media import refusing_mismatch
from cachekit.prompts.prompt import as_tensor, checked_tokens
from cachekit.store import files


class DecodeState:
    """A batch of token sequences, their cache, and the model's prediction after them. Get one from `prefill` or `load`.

    Go on with `step`, `extend` or `cachekit.decode`, branch with `fork`, and go back with `rewind`. The state keeps the
    mask and the positions, so each row comes out as if it ran alone. The tensors that it returns are copies, and a call
    that fails or is interrupted leaves it as it was. It serves one thread at a time.
    """

    def __init__(self, engine: StateEngine) -> None:
        self.engine = engine

    def __repr__(self) -> str:
        return f"DecodeState({self.engine.last.prompt.rows} x {self.length} tokens)"

    def __deepcopy__(self, memo: dict[int, Any]) -> "DecodeState":
        return self.fork()

    @property
    def tokens(self) -> torch.Tensor:
        """All ids so far, `[batch, length]`, with their padding. Positions that were given as embeddings hold -1."""
        return self.engine.last.prompt.tokens.to(self.engine.runner.device, copy=True)

    @property
    def attention_mask(self) -> torch.Tensor:
        """`[batch, length]`: 1 for a token, 0 for padding."""
        return self.engine.last.prompt.mask.to(self.engine.runner.device, torch.long)

    @property
    def finished(self) -> torch.Tensor:
        """`[batch]` booleans: the rows that `decode` has stopped, other than for length or time."""
        return self.engine.last.stopped.to(self.engine.runner.device, copy=True)

    @property
    def length(self) -> int:
        """The number of columns in `tokens`, padding included."""
        return self.engine.last.prompt.length

    @property
    def logits(self) -> torch.Tensor:
        """`[batch, vocab]`: each row's prediction after its last real token, or NaN if it has none."""
        return self.engine.fed().logits

    @property
    def cache(self) -> Cache | EncoderDecoderCache:
        """The cache, for `model(...)` calls. It holds all of `tokens`, with each row's padding moved to its left.

        Writing to it ends this state, so lend out `state.fork().cache`. If the rows are padded, give the model an
        `attention_mask` for all columns, and `position_ids`.
        """
        engine = self.engine
        if not engine.cache.core.can_show(contents := engine.fed()):
            engine.commit(lambda: lined_up(engine.runner, engine.cache, contents))
            check_shown(engine.cache)
        return outer(engine.cache)

    def step(self, tokens: torch.Tensor) -> None:
        """Add one token to each row, finished or not, and update `logits`. `tokens` is `[batch]`."""
        tokens = as_tensor("tokens", tokens)
        if tokens.ndim != 1:
            raise CacheError(f"step takes one token a row, [batch], not {list(tokens.shape)}. For more, use extend.")
        contents = self.engine.contents()
        ids, mask = checked_tokens(tokens[:, None], None, self.engine.runner.profile.vocab, contents.prompt.rows)
        self.engine.append(contents, contents.prompt.append(ids, mask), ~mask[:, 0], is_prompt=False, lazy=False)

    def extend(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **media: Any) -> None:
        """Add `[batch, new]` ids, padded on either side, and update `logits`.

        `attention_mask`, and a processor's images or audio in `media`, cover the new tokens only.
        """
        contents = self.engine.contents()
        prompt = longer_prompt(self.engine.runner.profile, contents.prompt, input_ids, attention_mask, media)
        finished = contents.stopped & ~prompt.mask[:, contents.prompt.length :].any(1)
        with refusing_mismatch(warm=True) if len(prompt.media) > len(contents.prompt.media) else nullcontext():
            self.engine.append(contents, prompt, finished, is_prompt=True, lazy=False)

    def rewind(self, length: int) -> None:
        """Go back to the first `length` columns: at least 1, and all that are compressed.

        It works on every kind of layer. What a sliding or recurrent one has dropped is computed again when needed.
        """
        engine, length = self.engine, whole_number("length", length)
        contents = engine.contents()
        if length > self.length:
            raise CacheError(f"Cannot rewind to {length} tokens: the state has {self.length}.")
        finished = contents.stopped & ~contents.prompt.mask[:, length:].any(1)
        shorter = replace(rewound(engine.runner, contents, length), finished=finished, after_prompt=True)
        engine.commit(lambda: shorter if engine.changes.can_wait else fed(engine.runner, engine.cache, shorter))
        engine.changes.after_rewind(shorter)

    def select(self, rows: Rows) -> None:
        """Keep the rows with these indices, in this order. A row may be named more than once."""
        chosen = row_list(rows, self.engine.last.prompt.rows)
        contents = self.engine.contents().select(chosen)
        if not any(contents.prompt.totals):
            raise CacheError("None of these rows has a token. Keep one that does, or extend them first.")
        self.engine.cache.core.check_rows(len(chosen))
        fewer = len(chosen) < self.engine.last.prompt.rows
        contents = self.engine.commit(lambda: replace(contents, sequences=trimmed(contents.sequences)))
        if fewer and self.engine.cache.core.pager.spare.pages:  # give back what the others had reserved
            self.engine.cache.core.reserve(contents)

    def fork(self, n: int = 1) -> "DecodeState":
        """Return an independent state that has each row `n` times in a row. It copies no keys."""
        return DecodeState(self.engine.fork(repeated_rows(self.engine.last.prompt.rows, n)))

    def generate(self, **kwargs: Any) -> Any:
        """Run `model.generate` from here, with any of its options and strategies, and return its result.

        The sequences begin with `tokens`. This state does not change, and the patch need not be on.
        """
        twin = self.fork().engine
        return generate_from(twin.runner, twin.cache, twin.options, kwargs)

    def score(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None) -> torch.Tensor:
        """Return the log-probability of each token of the continuations `[batch, new]`, with 0 at padding.

        A state of one row takes any number of continuations, and any other one for each row. It does not change.
        """
        engine, prompt = self.engine, self.engine.last.prompt
        rows = prompt.rows if prompt.rows > 1 else None
        tokens, mask = checked_tokens(input_ids, attention_mask, engine.runner.profile.vocab, rows)
        engine.cache.plan.sizing.check(prompt.length + tokens.shape[1])
        return score_rows(engine.runner, engine.cache.plan, engine.fed(), tokens, mask)

    def compress(self, keep: float, *, tokenizer: Any = None) -> None:
        """Keep the share `keep` of the keys and values, above 0 and up to 1, and free the rest. This is lossy.

        The model repeats the text, and what it then attends to most stays. With a `tokenizer` it is asked in words to
        do so. That takes about two prefills. Sliding and recurrent layers stay as they are, and the state can no longer
        rewind into these tokens.
        """
        self.engine.compress(keep, Rereading(tokenizer))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state to one safetensors file, atomically. `cachekit.load` reads it back, in any process."""
        engine = self.engine
        files.write(path, files.Saved(engine.runner, engine.cache, engine.fed(), engine.options, engine.messages))


def load(path: str | os.PathLike[str], model: Any) -> DecodeState:
    """Return the state that `DecodeState.save` wrote to `path`.

    `model` must have the same weights, config and dtype. If not, or if the file is damaged, this raises `CacheError`.
    """
    saved = files.read(path, model)
    engine = StateEngine(saved.runner, saved.cache, saved.options, lambda: saved.contents)
    engine.messages = saved.messages
    return DecodeState(engine)
