"""Some rows on their way through the model together, as the left-padded rectangle that it expects."""

from typing import Any

import numpy as np
import torch

from cachekit.memory.sequence import Sequence
from cachekit.model.profile import Profile
from cachekit.prompts.prompt import EMBEDDED
from cachekit.prompts.row import Row

_NEVER = 1 << 40  # a row that begins at this column stores nothing


class Batch:
    """`rows` hold `sequences` in `start` columns, and each begins at its column in `pads`.

    A row whose sequence is None is a filler. It only keeps its place, and nothing is kept of it.
    """

    def __init__(self, rows: list[Row], sequences: list[Sequence | None], start: int, pads: list[int]) -> None:
        self.rows, self.sequences, self.start, self.pads = rows, sequences, start, pads
        self.stored_pads = tuple([pad if own else _NEVER for pad, own in zip(pads, sequences, strict=True)])

    def inputs(self, profile: Profile, stop: int) -> dict[str, Any]:
        """The ids of the columns up to `stop`, or their embeddings if the caller gave those."""
        tokens = self._tokens(profile, self.start, stop)
        if not (any(row.embedded for row in self.rows) and (tokens == EMBEDDED).any()):
            return {"input_ids": tokens}
        with torch.no_grad():
            embeds = profile.model.get_input_embeddings()(tokens.clamp(min=0).to(profile.device))
        for place, (row, pad) in enumerate(zip(self.rows, self.pads, strict=True)):
            if self.sequences[place] and row.prompt.embeds:
                columns = (tokens[place] == EMBEDDED).nonzero()[:, 0]
                embeds[place, columns] = row.prompt.embeds[row.index][columns + self.start - pad].to(embeds)
        return {"inputs_embeds": embeds}

    def history(self, profile: Profile, stop: int) -> torch.Tensor:
        """All ids up to `stop`. Embeddings have none."""
        tokens = self._tokens(profile, 0, stop)
        return tokens[:, ~(tokens == EMBEDDED).any(0)]

    def _tokens(self, profile: Profile, start: int, stop: int) -> torch.Tensor:
        """Fillers copy a real row. Padding is the caller's where that is a token, as foreign code may look at it."""
        real = [place for place, own in enumerate(self.sequences) if own]
        lines = np.zeros((len(self.rows), stop - start), np.int64)
        for place, (line, sequence) in enumerate(zip(lines, self.sequences, strict=True)):
            row, pad = self.rows[source := place if sequence else real[0]], self.pads[source]
            own = row.ids[max(start - pad, 0) : max(stop - pad, 0)]
            line[max(pad - start, 0) :][: len(own)] = own
            if start < pad:
                given = row.prompt.tokens[row.index][~row.prompt.mask[row.index]][start : min(pad, stop)].numpy()
                line[: len(given)] = given * ((given >= 0) & (given < profile.vocab))
        return torch.from_numpy(lines)

    def positions(self, first: int, stop: int) -> torch.Tensor:
        """For a model that numbers its tokens from `first`."""
        lines = []
        for row, pad, own in zip(self.rows, self.pads, self.sequences, strict=True):
            if own:
                count, offset = self.start - pad, row.offset(self.start - pad, first)
                lines.append([max(token, 0) + offset for token in range(count, stop - pad)])
            else:  # it stays at its last position, which keeps the batch in its rotary regime
                lines.append([max(row.total - 1, 0) + first] * (stop - self.start))
        return torch.from_numpy(np.array(lines, np.int64))
