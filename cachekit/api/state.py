"""The hand-off between prefill and a decode loop."""

import os
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from cachekit.engine.prefill import check_shown, lined_up
from cachekit.engine.reread import Rereading
from cachekit.engine.scoring import score_rows
from cachekit.engine.state import InnerState
from cachekit.errors import CacheError, whole_number
from cachekit.hf.cache import Cache
from cachekit.hf.encoder_decoder import EncoderDecoderCache, outer
from cachekit.hf.layers.base import RowIndices, repeated_rows, row_list
from cachekit.memory.sequence import trimmed
from cachekit.patching.patch import generate_from
from cachekit.prompts.checks import as_tensor, checked_tokens
from cachekit.prompts.inputs import longer_prompt, with_embeds
from cachekit.prompts.media import refusing_mismatch
from cachekit.store import files


class DecodeState:
    """A batch of token sequences, their cache, and the model's prediction after them. Get one from `prefill` or `load`.

    Go on with `step`, `extend` or `cachekit.decode`, branch with `fork`, and go back with `rewind`. The state keeps the
    mask and the positions, so each row comes out as if it ran alone. The tensors that it returns are copies, and a call
    that fails or is interrupted leaves it as it was. It serves one thread at a time.
    """

    def __init__(self, inner: InnerState) -> None:
        self.inner = inner

    def __repr__(self) -> str:
        return f"DecodeState({self.inner.last.prompt.rows} x {self.length} tokens)"

    def __deepcopy__(self, memo: dict[int, Any]) -> "DecodeState":
        return self.fork()

    @property
    def tokens(self) -> torch.Tensor:
        """All ids so far, `[batch, length]`, with their padding. Positions that were given as embeddings hold -1."""
        return self.inner.last.prompt.tokens.to(self.inner.engine.device, copy=True)

    @property
    def attention_mask(self) -> torch.Tensor:
        """`[batch, length]`: 1 for a token, 0 for padding."""
        return self.inner.last.prompt.mask.to(self.inner.engine.device, torch.long)

    @property
    def finished(self) -> torch.Tensor:
        """`[batch]` booleans: the rows that `decode` has stopped, other than for length or time."""
        return self.inner.last.stopped.to(self.inner.engine.device, copy=True)

    @property
    def length(self) -> int:
        """The number of columns in `tokens`, padding included."""
        return self.inner.last.prompt.length

    @property
    def logits(self) -> torch.Tensor:
        """`[batch, vocab]`: each row's prediction after its last real token, or NaN if it has none."""
        return self.inner.completed().logits

    @property
    def hidden_states(self) -> torch.Tensor:
        """`[batch, layers, width]`: the `hidden_layers` at each row's last token, or NaN if it has none."""
        if not (layers := self.inner.engine.hidden_layers):
            raise CacheError("This state keeps no hidden states. Pass hidden_layers to prefill.")
        rows = [own.hidden and own.hidden.of(layers) for own in self.inner.completed().sequences]
        like = next(row for row in rows if row is not None)
        return torch.stack([torch.full_like(like, torch.nan) if row is None else row for row in rows])

    @property
    def cache(self) -> Cache | EncoderDecoderCache:
        """The cache, for `model(...)` calls. It holds all of `tokens`, with each row's padding moved to its left.

        Writing to it ends this state, so lend out `state.fork().cache`. If the rows are padded, give the model an
        `attention_mask` for all columns, and `position_ids`.
        """
        inner = self.inner
        if not inner.cache.core.can_show(contents := inner.completed()):
            inner.commit(lambda: lined_up(inner.engine, contents))
            check_shown(inner.cache)
        inner.cache.core.lend()
        return outer(inner.cache)

    def step(self, tokens: torch.Tensor | None = None, *, inputs_embeds: torch.Tensor | None = None) -> None:
        """Add one token to each row, finished or not, and update `logits`.

        Pass either `tokens`, `[batch]`, or `inputs_embeds`, `[batch, width]`.
        """
        if (tokens is None) == (inputs_embeds is None):
            raise CacheError("step takes either tokens or inputs_embeds. Pass one.")
        if inputs_embeds is not None:
            longer = with_embeds(self.inner.engine.profile, (held := self.inner.contents()).prompt, inputs_embeds)
            return self.inner.append(held, lambda: (longer, None))
        tokens, inner = tokens.cpu() if isinstance(tokens, torch.Tensor) else as_tensor("tokens", tokens), self.inner
        if tokens.ndim != 1:
            raise CacheError(f"step takes one token a row, [batch], not {list(tokens.shape)}. For more, use extend.")
        contents, ids, vocab = inner.contents(), tokens.unsqueeze(1), inner.engine.profile.vocab
        values = tokens.tolist() if tokens.dtype == torch.long else []
        if len(values) != contents.prompt.rows or min(values) < 0 or max(values) >= vocab:
            ids, _ = checked_tokens(ids, None, vocab, contents.prompt.rows)  # it is slower, and says what is wrong
        return inner.append(contents, lambda: (contents.prompt.append(ids), None))

    def extend(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **media: Any) -> None:
        """Add `[batch, new]` ids, padded on either side, and update `logits`.

        `attention_mask`, and a processor's images or audio in `media`, cover the new tokens only.
        """
        contents = self.inner.contents()
        prompt = longer_prompt(self.inner.engine.profile, contents.prompt, input_ids, attention_mask, media)
        finished = contents.stopped & ~prompt.mask[:, contents.prompt.length :].any(1)
        with refusing_mismatch(warm=True) if len(prompt.media) > len(contents.prompt.media) else nullcontext():
            self.inner.append(contents, lambda: (prompt, finished), from_caller=True)

    def rewind(self, length: int) -> None:
        """Go back to the first `length` columns: at least 1, and all that are compressed.

        It works on every kind of layer. What a sliding or recurrent one has dropped is computed again when needed.
        """
        self.inner.rewind(whole_number("length", length))

    def select(self, rows: RowIndices) -> None:
        """Keep the rows with these indices, in this order. A row may be named more than once."""
        chosen = row_list(rows, self.inner.last.prompt.rows)
        contents = self.inner.contents().select(chosen)
        if not any(contents.prompt.totals):
            raise CacheError("None of these rows has a token. Keep one that does, or extend them first.")
        self.inner.cache.core.check_rows(len(chosen))
        fewer = len(chosen) < self.inner.last.prompt.rows
        contents = self.inner.commit(lambda: replace(contents, sequences=trimmed(contents.sequences)))
        if fewer and self.inner.cache.core.pager.spare.pages:  # give back what the others had reserved
            self.inner.cache.core.reserve(contents)

    def fork(self, n: int = 1) -> "DecodeState":
        """Return an independent state that has each row `n` times in a row. It copies no keys."""
        return DecodeState(self.inner.fork(repeated_rows(self.inner.last.prompt.rows, n)))

    def generate(self, **kwargs: Any) -> Any:
        """Run `model.generate` from here, with any of its options and strategies, and return its result.

        The sequences begin with `tokens`. This state does not change, and the patch need not be on.
        """
        twin = self.fork().inner
        return generate_from(twin.engine, twin.options, kwargs)

    def score(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None) -> torch.Tensor:
        """Return the log-probability of each token of the continuations `[batch, new]`, with 0 at padding.

        A state of one row takes any number of continuations, and any other one for each row. It does not change.
        """
        engine, prompt = self.inner.engine, self.inner.last.prompt
        rows = prompt.rows if prompt.rows > 1 else None
        tokens, mask = checked_tokens(input_ids, attention_mask, engine.profile.vocab, rows)
        engine.cache.plan.sizing.check(prompt.length + tokens.shape[1])
        return score_rows(engine, self.inner.completed(), tokens, mask)

    def compress(self, keep: float, *, tokenizer: Any = None) -> None:
        """Keep the share `keep` of the keys and values, above 0 and up to 1, and free the rest. This is lossy.

        The model repeats the text, and what it then attends to most stays. With a `tokenizer` it is asked in words to
        do so. That takes about two prefills. Sliding and recurrent layers stay as they are, and the state can no longer
        rewind into these tokens.
        """
        self.inner.compress(keep, Rereading(tokenizer))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state to one safetensors file, atomically. `cachekit.load` reads it back, in any process."""
        inner = self.inner
        files.write(path, files.Saved(inner.engine, inner.completed(), inner.options, inner.messages))


def load(path: str | os.PathLike[str], model: Any) -> DecodeState:
    """Return the state that `DecodeState.save` wrote to `path`.

    `model` must have the same weights, config and dtype. If not, or if the file is damaged, this raises `CacheError`.
    """
    saved = files.read(path, model)
    inner = InnerState(saved.engine, saved.options, lambda: saved.contents)
    inner.messages = saved.messages
    return DecodeState(inner)
