"""The oracle for compressed states: a forward with no cache, in which later tokens do not see what was dropped."""

from contextlib import contextmanager
from functools import lru_cache, partial
from unittest import mock

import torch
from transformers.modeling_utils import AttentionInterface

import cachekit
from cachekit.engine import compression
from cachekit.hf.routing import listening
from tests import rounding
from tests.helpers import close, on_device


@contextmanager
def choices():
    """Collects, for each row that is compressed, the entries that stay: by layer, bool `[heads, tokens]`."""
    seen, highest = [], compression.highest
    with mock.patch.object(compression, "highest", lambda *args: seen.append(highest(*args)) or seen[-1]):
        yield seen


@lru_cache(maxsize=1)
def _layers_in_order(model):
    """A module may serve several layers, or use another's keys."""
    order, state = [], cachekit.prefill(model, [[5]])
    with listening(lambda layer, *_: order.append(layer)):
        given = {"position_ids": torch.tensor([[1]])} if state.cache.plan.traits.restarts_positions else {}
        model(state.tokens, cache=state.cache, use_cache=True, **on_device(model, given))
    return order


def masked_logits(model, ids, kept, rounded=None):
    """`[tokens, vocab]` for one row. `rounded` has, by layer, the keys and values that later tokens are to see."""
    find, order = AttentionInterface.get_interface, list(_layers_in_order(model))

    def attend(function, module, query, keys, values, mask=None, attention_mask=None, **kwargs):
        layer, mask = order.pop(0), attention_mask if mask is None else mask
        if layer not in kept:
            return function(module, query, keys, values, mask, **kwargs)
        count, length, sharing = keys.shape[2], kept[layer].shape[1], query.shape[1] // keys.shape[1]
        seen = keys.new_ones(count, count, dtype=torch.bool).tril().repeat(1, query.shape[1], 1, 1)
        seen[:, :, length:, :length] &= kept[layer].to(seen).repeat_interleave(sharing, 0)[:, None]
        mask = query.new_zeros(seen.shape).masked_fill(~seen, -1e30)
        output = function(module, query, keys, values, mask, **kwargs)[0]
        if rounded:
            pairs = zip(rounded[layer], (keys, values), strict=True)
            pair = [torch.cat([old[None], own[:, :, length:]], 2) for old, own in pairs]
            output[:, length:] = function(module, query, *pair, mask, **kwargs)[0][:, length:]
        return output, None

    def masking(*args, **kwargs):
        return partial(attend, find(*args, **kwargs))

    with mock.patch.object(AttentionInterface, "get_interface", masking):
        return model(torch.as_tensor(ids, device=model.device).view(1, -1), use_cache=False).logits[0].float()


def assert_masked(model, state, kept):
    """`kept` is by row. A packed state must be one that `rounding` follows."""
    for found, row, real, own in zip(state.logits, state.tokens, state.attention_mask.bool(), kept, strict=True):
        possible = rounding.possible_logits(model, ids := row[real], len(ids) - 1, own)
        close(found, rounding.chosen(masked_logits(model, ids, own)[-1:], possible, found[None])[0])


def stored(state, kept):
    """What the first row of a quantized state holds of its compressed tokens, each entry in its column."""
    found = {}
    for layers, track in state.inner.last.sequences[0].tracks.items():
        for member, layer in enumerate(layers) if track.compressed else ():
            paging, first = track.layout.paging, track.sinks.size
            found[layer] = [torch.zeros(*kept[layer].shape, own.width) for own in (paging.keys, paging.values)]
            for side, (name, dense) in enumerate(zip(("keys", "values"), found[layer], strict=True)):
                dense[:, :first] = track.sinks.pages[0].view(name, member)
                for head, own in enumerate(kept[layer]):
                    dense[head, first:][own[first:]] = track.surviving.read(member, head)[side]
    return found
