"""Some rows on their way through the model together, as the left-padded rectangle that it expects."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from cachekit.engine.runner import Runner
from cachekit.hf.cache import Cache
from cachekit.memory.held import Held
from cachekit.prompts.media import TOKEN_TYPES
from cachekit.prompts.prompt import EMBEDDED, Media, Source
from cachekit.prompts.row import Row

_NEVER = 1 << 40  # a row that begins at this column stores nothing


def source_of(rows: list[Row]) -> Source | None:
    """What the encoder made of these rows' inputs."""
    sources = [(row.prompt.source, row.index) for row in rows if row.prompt.source]
    return Source.joined(sources) if sources else None


def show_rows(
    runner: Runner, cache: Cache, held: list[Held | None], start: int, pads: list[int], source: Source | None
) -> tuple[int, ...]:
    """Have the cache hold these rows in `start` columns. Returns the column from which each is stored."""
    lead = next(filter(None, held))
    stored_pads = tuple(pad if own else _NEVER for pad, own in zip(pads, held, strict=True))
    runner.add_layers(cache, lead.layers, source)
    cache.core.show([own or Held(0, {}, lead.state, lead.cross) for own in held], start, stored_pads)
    return stored_pads


class Batch:
    """`rows` hold `held` in `start` columns, and each begins at its column in `pads`.

    A row whose `held` is None only keeps its place. It is fed a copy of another's tokens, and nothing is kept of it.
    """

    def __init__(
        self, runner: Runner, cache: Cache, rows: list[Row], held: list[Held | None], start: int, pads: list[int]
    ) -> None:
        self.runner, self.cache, self.rows, self.start, self.pads = runner, cache, rows, start, pads
        self.is_live = [own is not None for own in held]
        self.lead = self.is_live.index(True)
        self.source = source_of(rows)
        self.stored_pads = show_rows(runner, cache, held, start, pads, self.source)

    def collect(self, undone: list[int] | None = None) -> list[Held]:
        """Without the last `undone` tokens of each row, for which the cache must have been recording."""
        core = self.cache.core
        if not (undone and any(undone)):
            return core.collect(self.stored_pads)
        for part in core.parts().values():
            part.take_back(undone)
        return [own.taken_back(count) for own, count in zip(core.collect(self.stored_pads), undone, strict=True)]

    def feed(self, stop: int, keep: int = 1) -> torch.Tensor:
        """Feed the columns up to `stop`, and return the logits after the last `keep`, `[rows, keep, vocab]`."""
        tokens = self._tokens(self.start, stop)
        has_embeds = any(row.embedded for row in self.rows) and (tokens == EMBEDDED).any()
        inputs = {"inputs_embeds": self._embeds(tokens)} if has_embeds else {"input_ids": tokens}
        return self._forward(inputs, stop, self._positions(stop), keep)

    def feed_media(self, media: Media) -> torch.Tensor:
        inputs = {"input_ids": media.tokens, **media.inputs}
        for name in inputs.keys() & set(TOKEN_TYPES) if self.runner.profile.traits.types_cover_cache else ():
            inputs[name] = F.pad(inputs[name], (self.start, 0))
        return self._forward(inputs, self.start + media.tokens.shape[1], media.positions)

    def _forward(self, inputs: dict[str, Any], stop: int, positions: torch.Tensor, keep: int = 1) -> torch.Tensor:
        history = None
        if self.runner.prepares_inputs:  # it wants to see the ids so far. Embeddings have none.
            history = self._tokens(0, stop)
            history = history[:, ~(history == EMBEDDED).any(0)]
        start, pads = self.start, self.pads
        logits = self.runner.forward(self.cache, inputs, start, stop, pads, positions, self.source, history, keep)
        self.start = stop
        return logits

    def _tokens(self, start: int, stop: int) -> torch.Tensor:
        """`[rows, stop - start]`. Padding is the caller's where that is a token, as foreign code may look at it."""
        sources = [place if live else self.lead for place, live in enumerate(self.is_live)]
        rows, pads = [self.rows[place] for place in sources], [self.pads[place] for place in sources]
        lines = np.zeros((len(rows), stop - start), np.int64)
        for line, row, pad in zip(lines, rows, pads, strict=True):
            own = row.ids[max(start - pad, 0) : max(stop - pad, 0)]
            line[max(pad - start, 0) :][: len(own)] = own
            if start < pad:
                given = row.prompt.tokens[row.index][~row.prompt.mask[row.index]][start : min(pad, stop)].numpy()
                line[: len(given)] = given * ((given >= 0) & (given < self.runner.profile.vocab))
        return torch.from_numpy(lines)

    def _embeds(self, tokens: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            embeds = self.runner.model.get_input_embeddings()(tokens.clamp(min=0).to(self.runner.device))
        for place, (row, pad) in enumerate(zip(self.rows, self.pads, strict=True)):
            if self.is_live[place] and row.prompt.embeds:
                columns = (tokens[place] == EMBEDDED).nonzero()[:, 0]
                embeds[place, columns] = row.prompt.embeds[row.index][columns + self.start - pad].to(embeds)
        return embeds

    def _positions(self, stop: int) -> torch.Tensor:
        lines, first = [], self.runner.first_position
        for row, pad, live in zip(self.rows, self.pads, self.is_live, strict=True):
            # A filler stays at its last position, which keeps the batch in its rotary regime.
            last = max(row.total - 1, 0)
            lines.append((pad, last, row.offset(self.start - pad, first)) if live else (-_NEVER, last, first))
        pad, last, offset = torch.tensor(lines, device="cpu").T[..., None]
        return torch.minimum(torch.arange(self.start, stop, device="cpu") - pad, last).clamp(min=0) + offset
