"""Scores a text's keys and values by the attention that they get when the model repeats it. This is KVzip's method."""

from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import torch

from cachekit.attention.exact import Weighting
from cachekit.engine.engine import Engine
from cachekit.errors import CacheError
from cachekit.hf.routing import listening
from cachekit.memory.sequence import Sequence
from cachekit.memory.span import Span
from cachekit.prompts.prompt import Row

FIRST = 4  # tokens on which heads rest the attention that they have no use for
CHUNK = 1024
_LEAST_CHUNK, _CUE = 16, 8
_WEIGHTS = 1 << 24  # computed at a time
_ASKS = (
    "\n\nRepeat the previous context exactly.",
    "\n\nRepeat the part of the previous context exactly, starting with ",
)

Scores = dict[int, torch.Tensor]  # by layer, `[heads, tokens]`


class Heard(NamedTuple):
    scores: Scores
    queries: dict[int, torch.Tensor]  # by layer, the sum of each head's queries' outer products


class Rereading:
    """With a `tokenizer` the model is asked to repeat the text. `progress` gets the count of tokens scored."""

    def __init__(self, tokenizer: Any = None, progress: Callable[[int], None] | None = None) -> None:
        if isinstance(tokenizer, str) or not (tokenizer is None or hasattr(tokenizer, "encode")):
            raise CacheError(f"tokenizer must be the model's tokenizer, not a {type(tokenizer).__name__}.")
        self.asks = [tokenizer.encode(text, add_special_tokens=False) if tokenizer else list[int]() for text in _ASKS]
        self.progress = progress

    def run(self, engine: Engine, row: Row, sequence: Sequence) -> Heard:
        """For the layers that keep every token. Each chunk is repeated after the whole text, and then forgotten."""
        if max(chain([0], *self.asks)) >= engine.profile.vocab:
            raise CacheError("The tokenizer gives ids that the model does not have. Pass the model's own, or none.")
        size = _chunk_size(engine, row.total, max(map(len, self.asks)) + _CUE)
        scores, queries = dict[int, list[torch.Tensor]](), dict[int, torch.Tensor]()
        for start in range(0, row.total, size):
            stop = min(start + size, row.total)
            ids = [*self.asks[bool(start)], *row.ids[max(start - _CUE, 0) : stop].tolist()]
            with listening(listener := _Listener(start, stop, row.total, queries)):
                engine.extend([row.extended(ids)], [sequence])
            for layer, own in listener.scores.items():
                scores.setdefault(layer, []).append(own.cpu())
            if self.progress is not None:
                self.progress(stop)
        return Heard({layer: torch.cat(own, 1) for layer, own in scores.items()}, queries)


def why_unreadable(engine: Engine, row: Row, sequence: Sequence, layers: list[int]) -> str | None:
    """Against scoring these layers, and against their attending to entries that have no columns. It costs one step."""
    _chunk_size(engine, row.total, _CUE)
    heard: dict[int, bool] = {}

    def note(layer: int, query: torch.Tensor, span: Span, weighting: Weighting | None) -> None:
        heard[layer] = (
            heard.get(layer, True) and weighting is not None and _is_plain(weighting, query.shape[2], span.count)
        )

    with listening(note):
        engine.extend([row.extended(row.ids[[-1, -1]])], [sequence])
    if missed := [layer for layer in layers if layer not in heard]:
        return f"layer {missed[0]} alters its cached keys, as latent attention does, or has attention code of its own"
    if odd := [layer for layer in layers if not heard[layer]]:
        return f"the attention of layer {odd[0]} has a bias or a mask by position, or is neither sdpa nor eager"
    return None


def _is_plain(weighting: Weighting, new: int, count: int) -> bool:
    if weighting.bias is not None or (mask := weighting.mask) is None:
        return weighting.bias is None
    causal = torch.ones(new, count, dtype=torch.bool, device=mask.device).tril(count - new)
    return bool((mask == causal if mask.dtype == torch.bool else torch.where(causal, mask == 0, mask < -1e4)).all())


def _chunk_size(engine: Engine, length: int, lead: int) -> int:
    """A chunk and the `lead` tokens before it should stay within the model's context."""
    profile = engine.profile
    if (room := (profile.context or length + lead + CHUNK) - length - lead) >= _LEAST_CHUNK:
        return min(room, CHUNK)
    if profile.has_position_table:
        raise CacheError(
            f"Compressing has the model repeat the text, and after {length} tokens it has too few of its "
            f"{profile.context} positions left for that. Shorten the text by {_LEAST_CHUNK - room} tokens."
        )
    return CHUNK


class _Listener:
    """While tokens `start` to `stop` are repeated after all `length`: the attention that each of them gets."""

    def __init__(self, start: int, stop: int, length: int, queries: dict[int, torch.Tensor]) -> None:
        self.start, self.stop, self.length, self.queries = start, stop, length, queries
        self.scores: Scores = {}

    def __call__(self, layer: int, query: torch.Tensor, span: Span, weighting: Weighting | None) -> None:
        if weighting is not None and not span.columns.paging.window:
            with torch.autocast(query.device.type, enabled=False):
                self._hear(layer, query, span, weighting)

    def _hear(self, layer: int, query: torch.Tensor, span: Span, weighting: Weighting) -> None:
        # The rest of the text is left out of the softmax, so that the work does not grow with it.
        held, first = span.ordered()[0][0].to(query.device), min(FIRST, self.start)
        keys = torch.cat([held[:, :first], held[:, self.start : self.stop], held[:, self.length :]], 1).float()
        (heads, new, _), count = query.shape[1:], keys.shape[1]
        queries = query[0].float().unflatten(0, (len(keys), -1)) * weighting.scale
        self.queries[layer] = (queries.mT @ queries).sum(1).cpu() + self.queries.get(layer, 0)
        places, step = torch.arange(count, device=query.device), max(_WEIGHTS // (heads * count), 1)
        for some, own in zip(queries.split(step, 2), places[-new:].split(step), strict=True):
            logits = (some.flatten(1, 2) @ keys.mT).unflatten(1, (-1, len(own)))
            if weighting.softcap:
                logits = (logits / weighting.softcap).tanh_() * weighting.softcap
            logits[..., -new:].masked_fill_(places[-new:] > own[:, None], -torch.inf)
            total = logits.logsumexp(3, keepdim=True)
            if weighting.sinks is not None:
                total = total.logaddexp(weighting.sinks.float().view(len(keys), -1, 1, 1))
            # KVzip takes the largest weight. The sum of squares also counts many smaller ones, and loses less.
            squares = (logits[..., first : first + self.stop - self.start] - total).mul_(2).exp_().sum((1, 2))
            self.scores[layer] = squares + self.scores.get(layer, 0)
