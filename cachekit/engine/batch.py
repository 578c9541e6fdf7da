"""Some rows on their way through the model together, as the left-padded rectangle that it expects."""

from typing import Any

import torch
import torch.nn.functional as F

from cachekit.engine.runner import Runner
from cachekit.hf.cache import Cache
from cachekit.memory.held import Held
from cachekit.prompts.media import TOKEN_TYPES
from cachekit.prompts.prompt import EMBEDDED, Media
from cachekit.prompts.row import Row

_NEVER = 1 << 40  # a row that begins at this column stores nothing


class Batch:
    """`rows` hold `held` in `start` columns, and each begins at its column in `pads`.

    A row whose `held` is None only keeps its place. It is fed a copy of another's tokens, and nothing is kept of it.
    """

    def __init__(
        self, runner: Runner, cache: Cache, rows: list[Row], held: list[Held | None], start: int, pads: list[int]
    ) -> None:
        self.runner, self.cache, self.rows, self.start, self.pads = runner, cache, rows, start, pads
        self.prompt, self.is_live = rows[0].prompt, [own is not None for own in held]
        self.lead = self.is_live.index(True)
        lead = held[self.lead]
        assert lead is not None
        self.stored_pads = tuple(pad if live else _NEVER for pad, live in zip(pads, self.is_live, strict=True))
        self.source = self.prompt.source and self.prompt.source.select([row.index for row in rows])
        runner.add_layers(cache, lead.layers, self.source)
        filler = Held(0, {}, lead.state, lead.cross)
        cache.core.show([own or filler for own in held], start, self.stored_pads)

    def collect(self) -> list[Held]:
        return self.cache.core.collect(self.stored_pads)

    def feed(self, stop: int) -> torch.Tensor:
        """Feed the columns up to `stop`, and return the logits after them, `[rows, vocab]`."""
        if self.runner.arriving is not None:
            return self._forward({"input_ids": self.runner.arriving}, stop, self._positions(stop))
        tokens = self._tokens(self.start, stop)
        embeds = self._embeds(tokens) if self.prompt.embeds and (tokens == EMBEDDED).any() else None
        inputs = {"input_ids": tokens} if embeds is None else {"inputs_embeds": embeds}
        return self._forward(inputs, stop, self._positions(stop))

    def feed_media(self, media: Media) -> torch.Tensor:
        inputs = {"input_ids": media.tokens, **media.inputs}
        for name in inputs.keys() & set(TOKEN_TYPES) if self.runner.profile.traits.types_cover_cache else ():
            inputs[name] = F.pad(inputs[name], (self.start, 0))
        return self._forward(inputs, self.start + media.tokens.shape[1], media.positions)

    def _forward(self, inputs: dict[str, Any], stop: int, positions: torch.Tensor) -> torch.Tensor:
        history = None
        if self.runner.prepares_inputs:  # it wants to see the ids so far. Embeddings have none.
            history = self._tokens(0, stop)
            history = history[:, ~(history == EMBEDDED).any(0)]
        logits = self.runner.forward(self.cache, inputs, self.start, stop, self.pads, positions, self.source, history)
        self.start = stop
        return logits

    def _tokens(self, start: int, stop: int) -> torch.Tensor:
        """`[rows, stop - start]`. Padding is the caller's where that is a token, as foreign code may look at it."""
        slots = [slot if live else self.lead for slot, live in enumerate(self.is_live)]
        prompt, rows = self.prompt, [self.rows[slot].index for slot in slots]
        if all(stop - self.pads[slot] == self.rows[slot].total for slot in slots):
            tokens, real = (tensor[rows, start - stop :] for tensor in (prompt.tokens, prompt.mask))
            if real.shape[1] == stop - start and real.all():  # the usual step
                return tokens
        tokens = prompt.tokens.new_zeros(len(rows), stop - start)
        for line, slot in zip(tokens, slots, strict=True):
            row, pad = self.rows[slot], self.pads[slot]
            own = row.tokens[max(start - pad, 0) : max(stop - pad, 0)]
            line[max(pad - start, 0) :][: len(own)] = own
            if start < pad:
                given = prompt.tokens[row.index][~prompt.mask[row.index]][start : min(pad, stop)]
                line[: len(given)] = given * ((given >= 0) & (given < self.runner.profile.vocab))
        return tokens

    def _embeds(self, tokens: torch.Tensor) -> torch.Tensor:
        assert self.prompt.embeds
        with torch.no_grad():
            embeds = self.runner.model.get_input_embeddings()(tokens.clamp(min=0).to(self.runner.device))
        for slot, (row, pad) in enumerate(zip(self.rows, self.pads, strict=True)):
            if self.is_live[slot]:
                columns = (tokens[slot] == EMBEDDED).nonzero()[:, 0]
                embeds[slot, columns] = self.prompt.embeds[row.index][columns + self.start - pad].to(embeds)
        return embeds

    def _positions(self, stop: int) -> torch.Tensor:
        lines, first = [], self.runner.first_position
        for row, pad, live in zip(self.rows, self.pads, self.is_live, strict=True):
            # A filler stays at its last position, which keeps the batch in its rotary regime.
            last = max(row.total - 1, 0)
            lines.append((pad, last, row.offset(self.start - pad, first)) if live else (-_NEVER, last, first))
        pad, last, offset = torch.tensor(lines, device="cpu").T[..., None]
        return torch.minimum(torch.arange(self.start, stop, device="cpu") - pad, last).clamp(min=0) + offset
