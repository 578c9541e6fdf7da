"""The oracle for packed caches: the same forwards on transformers' own cache, given the dequantized history.

Rounding is then no excuse for a difference in logits. It is bounded apart, against that cache's exact keys and values.
A `Trail` follows one cache, and checks each block. `rounding.py` follows any number, with simpler bounds.
"""

import copy
from collections import defaultdict
from contextlib import contextmanager
from unittest import mock

import torch
import torch.nn.functional as F
from transformers import DynamicCache

import cachekit
from tests.helpers import close
from tests.rounding import INTEGER_NOISE, NOISE, eager_steps, value_ranges, value_step

DEFAULTS = {"backend": "native", "nbits": 4, "q_group_size": 64, "residual_length": 80, "sink_length": 4}


class Trail:
    """What each forward of one sequence saw of the past. A forward at an earlier column drops those after it."""

    def __init__(self, model, cache_config):
        self.model, self.config = model, DEFAULTS | cache_config
        bits = min(self.config.get(f"{side}_bits", self.config["nbits"]) for side in ("key", "value"))
        self.noise = INTEGER_NOISE if bits <= 4 else NOISE
        self.seen = {}  # first column -> layer -> keys and values
        self.longest, self.reached = 0, {}  # the greatest length so far, and before each forward

    @contextmanager
    def recording(self):
        """Note every eager forward over a cachekit cache."""
        update = cachekit.Cache.update

        def noting(cache, keys, values, index, *args, **kwargs):
            self.note(cache, index, keys, values)
            return update(cache, keys, values, index, *args, **kwargs)

        with mock.patch.object(cachekit.Cache, "update", noting), eager_steps():
            yield self

    def note(self, cache, index, keys, values):
        # An update may pack a block first, so `.keys` is not enough. Reading its result would keep the real step
        # from the packed kernel, so a copy takes it.
        layer = copy.deepcopy(cache.layers[index])
        start, new = layer.get_seq_length(), keys.shape[2]
        self.seen = {column: layers for column, layers in self.seen.items() if column <= start}
        if index == min(self.seen.setdefault(start, {}), default=index):
            self.reached[start], self.longest = self.longest, max(self.longest, start + new)
        self.seen[start][index] = [t[:, :, :-new].clone() for t in layer.update(keys, values)]

    def select(self, rows):
        for layers in self.seen.values():
            layers.update({index: [t[rows] for t in pair] for index, pair in layers.items()})

    def replay(self, cache, ids, mask=None):
        """The logits at every column of `ids`, which `cache` holds. Checks all that was dequantized on the way."""
        mask = torch.ones_like(ids) if mask is None else mask.long()
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        stock, logits = _Keeping(config=self.model.config), []
        stock.exact = defaultdict(list)
        starts = [start for start in sorted(self.seen) if start < ids.shape[1]]
        for start, stop in zip(starts, [*starts[1:], ids.shape[1]], strict=True):
            for index, pair in self.seen[start].items() if start else ():
                layer = stock.layers[index]
                assert [t.shape for t in pair] == [layer.keys.shape, layer.values.shape]
                layer.keys, layer.values = pair
            given = {"attention_mask": mask[:, :stop], "position_ids": positions[:, start:stop]}
            logits.append(self.model(ids[:, start:stop], cache=stock, **given).logits)
        rounded = False
        for index, pairs in stock.exact.items():
            for side, name in enumerate(("keys", "values")):
                views = {start: self.seen[start][index][side] for start in starts[1:]}
                views[ids.shape[1]] = getattr(cache.layers[index], name)
                rounded |= self._check(name, torch.cat([pair[side] for pair in pairs], 2), views, mask.bool())
        assert rounded, "nothing was packed"
        return torch.cat(logits, 1)

    def _check(self, name, exact, views, real):
        """`views` holds one layer's keys or values by the length at which they were read. Was any rounded?"""
        config, real = self.config, real[:, None, :, None]
        packable = real & (real.cumsum(2) > config["sink_length"])
        levels = 28 if config["backend"] == "fp8" else 2 ** config.get(f"{name[:-1]}_bits", config["nbits"]) - 1
        if name == "keys":
            turn, step = torch.eye(exact.shape[3]), torch.zeros_like(exact)
            for row, pad in enumerate((~real[:, 0, :, 0]).sum(1).tolist()):  # blocks count from a row's first token
                own = (tensor[row : row + 1, :, pad:] for tensor in (exact, packable))
                step[row : row + 1, :, pad:] = _key_ranges(*own, config["q_group_size"]) / levels
        else:
            turn, low, high = value_ranges(exact, config["q_group_size"])
            step = value_step(low, high, levels)
        settled = torch.full_like(exact, torch.nan)
        for stop, found in views.items():
            held = slice(stop - found.shape[2], stop)
            error = (found - exact[:, :, held]).where(real[:, :, held], 0)
            # Going back does not unpack the blocks that stay.
            longest = self.longest if stop == exact.shape[2] else self.reached[stop]
            old = torch.arange(stop)[held, None] < longest - config["residual_length"]
            # A whole step, not half: the fit gives up a line's extremes.
            allowed = (step * packable)[:, :, held] * old + self.noise
            assert ((error @ turn).abs() / allowed).max() <= 1, f"{name} at length {stop}"
            # A token is quantized once.
            known = settled[:, :, held]
            close(found, found.where(known.isnan(), known), 1e-5)
            known.copy_(found.where(error.abs().amax(3, keepdim=True) > self.noise, known))
        return not settled.isnan().all()


class _Keeping(DynamicCache):
    def update(self, keys, values, index, *args, **kwargs):
        self.exact[index].append((keys, values))
        return super().update(keys, values, index, *args, **kwargs)


def _key_ranges(keys, packable, block):
    """For each number, the range of its channel over its block."""
    length = keys.shape[2]
    ends = (F.pad(t.where(packable, -1e9), (0, 0, 0, -length % block), value=-1e9) for t in (keys, -keys))
    ranges = sum(t.unflatten(2, (-1, block)).amax(3) for t in ends).clamp(min=0)
    return ranges.repeat_interleave(block, 2)[:, :, :length]
