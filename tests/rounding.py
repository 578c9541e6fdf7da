"""The general form of `dequantized.py`: it notes what each forward over a packed cache saw of the past, eager or not.

While `following` is on, the oracles in `helpers.py` give transformers' own cache that past in place of its exact one.
So logits must agree as closely as on an exact cache, and the past must lie within one step of the quantizer.
"""

import copy
from collections import defaultdict
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from unittest import mock

import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_utils import AttentionInterface

from cachekit.attention import cuda
from cachekit.graphs.call import StepCall
from cachekit.hf.layers.attention import AttentionLayer
from cachekit.memory.group import Write
from cachekit.memory.span import Columns, Span
from cachekit.plan.packing import SHORT_STEP, Packing
from tests.interrupts import uninterrupted

NOISE = 1e-3  # between two exact runs
INTEGER_NOISE = 4e-3  # the CPU kernel rounds its factors to 16 bits to multiply them by codes of 4 bits or fewer

forwards = []  # a list of `Row`s for each that was noted
until_the_test_ends = ExitStack()


def eager_steps():
    """For a test that replaces a part of cachekit, which a replay would not call."""
    return mock.patch("cachekit.graphs.stepper.Stepper._fits_a_replay", lambda *_: False)


@dataclass(eq=False)
class Row:
    """One row of a forward. By layer, keys and values `[heads, tokens, width]`, without padding."""

    start: int
    packing: Packing
    past: dict = field(default_factory=dict)
    new: dict = field(default_factory=dict)
    survivors: dict = field(default_factory=dict)  # the keys and values of each head's compressed tokens
    replays: dict = field(default_factory=dict)

    @property
    def noise(self):
        return INTEGER_NOISE if min(self.packing.key_bits, self.packing.value_bits) <= 4 else NOISE


@contextmanager
def following():
    """No model may change while this is on, as the oracle remembers what it has computed."""
    add, result, anew, last = Write.add, Write.result, Write.anew, [None]

    @contextmanager
    def trying(call, only_on_error=False, taken_back=StepCall.taken_back):
        count = len(forwards)
        with taken_back(call, only_on_error):
            try:
                yield
            finally:
                if not only_on_error:  # a check's forward is no part of the text
                    forwards[count:], last[0] = [], None

    def checking(*args, check=cuda._check):
        count = len(forwards)
        check(*args)
        forwards[count:], last[0] = [], None

    def adding(write, layer, keys, values, **options):
        if write.new > SHORT_STEP and write.before.layout.paging.packing:  # it may keep no exact copy
            vars(write).setdefault("given", {})[layer] = keys.detach().clone(), values.detach().clone()
        return add(write, layer, keys, values, **options)

    def loading(*args):
        write = anew(*args)
        write.noted = set(write.members)  # it is no forward
        return write

    def ending(write, layers, dropped=0):
        noted = vars(write).setdefault("noted", set())  # a copy of a layer takes its result early
        if (packing := write.before.layout.paging.packing) and (fresh := set(layers) - noted):
            noted |= fresh
            # Each group of layers has a `Write` of its own.
            forward = id(write.spare), write.before.length, write.new, len(write.before.pads)
            if not forwards or last[0] != forward or forwards[-1][0].new.keys() & fresh:
                forwards.append([Row(0, packing) for _ in write.before.pads])
            last[0] = forward
            with uninterrupted():  # half a note would mislead the oracle
                _note(forwards[-1], write, fresh, write.after.length - dropped)
        return result(write, layers, dropped)

    try:
        with (
            mock.patch.multiple(Write, add=adding, result=ending, anew=loading),
            mock.patch.object(StepCall, "taken_back", trying),
            mock.patch.object(cuda, "_check", checking),
        ):
            yield forwards
    finally:
        forwards.clear()


def follow():
    """`following`, for the rest of this test."""
    if Write.result.__module__ != __name__:
        until_the_test_ends.enter_context(following())


def _note(rows, write, layers, stop):
    before, after, first = write.before, write.after, write.before.needed_from
    held, given, real = before.length - first, getattr(write, "given", None), []
    for row, track, pad in zip(rows, after.tracks, after.pads, strict=True):
        flags = [column >= pad and column - pad not in track.padding for column in range(stop)]
        row.start = sum(flags[: before.length])
        real.append(torch.tensor(flags[first:], dtype=torch.bool))
    columns = before.columns() if given else Columns(after.tracks, after.pads, first, stop)
    for layer in layers:
        pair = Span(columns, member := write.members[layer], given and given[layer]).from_pages()
        for place, (row, track, own) in enumerate(zip(rows, before.tracks, real, strict=True)):
            row.past[layer] = [side[place, :, :held][:, own[:held]] for side in pair]
            row.new[layer] = [side[place, :, held:][:, own[held:]] for side in pair]
            if track.compressed:
                row.survivors[layer] = [track.surviving.read(member, head) for head in range(pair[0].shape[1])]


# Giving an exact cache the same past.


@contextmanager
def given(noted, stock=None, steps=1, kept=None):
    """Exact caches repeat the `noted` forwards, and see their past. Yields a list that says which layers were rounded.

    They are cachekit's, unless one of transformers' is given. They keep their exact keys, to bound the rounding.
    """
    left, rounded = defaultdict(list), []
    for rows in noted:
        for layer in rows[0].new:
            left[layer].append(rows)

    def shown(layer, new, pair):
        if layer not in left:
            return pair
        pair, held = [side.clone() for side in pair], pair[0].shape[2] - new
        # A model that loops over its layers first writes several under one number, and they end in another order.
        alike = takewhile(lambda rows: rows[0].start == left[layer][0][0].start, left[layer])
        rows = next((rows for rows in alike if _wrote(rows[0], layer, [own[0] for own in pair])), left[layer][0])
        left[layer].remove(rows)
        for place, row in enumerate(rows):
            assert _wrote(row, layer, [own[place] for own in pair]), f"layer {layer} was given other keys"
            count = row.past[layer][0].shape[1]
            for side, whole in enumerate(own[place] for own in pair):
                exact = whole[:, held - count : held]
                past = row.past[layer][side]
                if layer in row.survivors:
                    past = _with_survivors(row, layer, side, exact, kept[layer])
                assert _is_rounded(past, exact.detach(), row, side, steps), f"layer {layer} holds another past"
                rounded.append(not _is_near(past, exact, row.noise).all())
                exact.copy_(past)
                if layer in row.survivors and side == 0:
                    exact[:, : kept[layer].shape[1]][~kept[layer]] = torch.nan  # for `_without_dropped`
        return tuple(pair)

    def ours(layer, keys, values, *args, update=AttentionLayer.update, **kwargs):
        return shown(layer.index, keys.shape[2], update(layer, keys, values, *args, **kwargs))

    def theirs(keys, values, layer_idx, *args, **kwargs):
        return shown(layer_idx, keys.shape[2], DynamicCache.update(stock, keys, values, layer_idx, *args, **kwargs))

    owner, update = (AttentionLayer, ours) if stock is None else (stock, theirs)
    with mock.patch.object(owner, "update", update), eager_steps():
        yield rounded
    assert not any(left.values()), "the exact cache took fewer forwards"


def twins(run, packed, exact, steps=1):
    """The results of `run` on `packed`, and on `exact` with the same past. Each is a cache, or options for one."""
    with following() as noted:
        found, noted = run(packed), list(noted)
    with given(noted, exact if isinstance(exact, DynamicCache) else None, steps) as rounded:
        expected = run(exact)
    return found, expected, any(rounded)


def _wrote(row, layer, pair):
    """Whether its new keys and values are the last of `pair`."""
    ends = [whole[:, max(whole.shape[1] - row.new[layer][0].shape[1], 0) :] for whole in pair]
    pairs = zip(row.new[layer], ends, strict=True)
    return all(new.shape == end.shape and _is_near(new, end, row.noise).all() for new, end in pairs)


def _is_near(found, expected, noise):
    """For each token."""
    return torch.isclose(found, expected, rtol=noise, atol=noise).all(2).all(0)


def _is_rounded(found, exact, row, side, steps=1):
    """`Trail` has the bounds of each block. These hold wherever a block begins."""
    if not exact.numel():
        return True
    bits, floating = (row.packing.key_bits, row.packing.value_bits)[side], row.packing.floating
    levels, error = 3.5 / torch.finfo(floating).eps if floating else 2**bits - 1, found - exact
    if side == 0:
        step = (exact.amax(1, keepdim=True) - exact.amin(1, keepdim=True)) / levels
    else:
        turn, low, high = value_ranges(exact[None], row.packing.block)
        step, error = value_step(low, high, levels), error @ turn
    return bool((error.abs() <= steps * step + row.noise).all())


def value_ranges(values, block):
    """The rotation of docs/file-format.md, and for each rotated number the extremes of its group of channels."""
    width = values.shape[3]
    channels = next(size for size in range(min(block, width), width + 1) if width % size == 0)
    turn = torch.ones(1, 1)
    while channels % (2 * len(turn)) == 0:
        turn = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5, turn)
    turn = torch.block_diag(*[turn] * (width // len(turn))).to(values)
    low, high = (values @ turn).unflatten(3, (-1, channels)).aminmax(dim=4)
    return turn, low.repeat_interleave(channels, 3), high.repeat_interleave(channels, 3)


def value_step(low, high, levels):
    return (high - low) / levels + (high - low + low.abs()) / 256  # their scales and zeros are bfloat16


def _with_survivors(row, layer, side, exact, kept):
    past, first = row.past[layer][side].clone(), min(row.packing.sinks, kept.shape[1])
    past[:, first : kept.shape[1]] = exact[:, first : kept.shape[1]]
    for head, entries in enumerate(row.survivors[layer]):
        past[head, first : kept.shape[1]][kept[head, first:]] = entries[side]
    return past


def _without_dropped():
    """Attention masks the keys that are NaN."""
    find = AttentionInterface.get_interface

    def attend(function, module, query, keys, values, mask=None, attention_mask=None, **kwargs):
        mask, (new, count) = attention_mask if mask is None else mask, (query.shape[2], keys.shape[2])
        if (dropped := keys[..., 0].isnan()).any():
            hidden = dropped.repeat_interleave(query.shape[1] // keys.shape[1], 1)[:, :, None]
            mask = -1e30 * (hidden | torch.ones(new, count, dtype=torch.bool).triu(count - new + 1))
        return function(module, query, keys.nan_to_num(), values, mask, **kwargs)

    return mock.patch.object(AttentionInterface, "get_interface", lambda *a, **k: partial(attend, find(*a, **k)))


# Finding the forwards that computed a text.


def possible_logits(model, ids, first, kept=None, encoded=None):
    """For each of the tokens `ids[first:]`, the logits after it in each forward that computed it, oldest first.

    A text has several, as the rounding depends on how it was fed. `kept` is what `masked.choices` gave for this row,
    and `encoded` has the inputs of an encoder.
    """
    found = [[] for _ in range(first, len(ids))]
    if forwards and found:
        text = _Text(model, ids, kept, encoded)
        for row, stop in text.stops.items():
            if stop > first and (replay := text.replay(row, stop)):
                for token in range(max(first, row.start), stop):
                    found[token - first].append(replay[1][token - row.start])
    return found


def chosen(exact, possible, near=None):
    """For each token, the last of its `possible` results, or the nearest. `exact` is right if nothing was packed."""
    if not any(possible):
        return exact
    results = [torch.stack([own, *others]) for own, others in zip(exact, possible, strict=True)]
    if near is None:
        return torch.stack([own[-1] for own in results])
    errors = [(own - found).reshape(len(own), -1).abs().amax(1) for own, found in zip(results, near, strict=True)]
    return torch.stack([own[error.argmin()] for own, error in zip(results, errors, strict=True)])


class _Text:
    """A row is known by its keys and values alone, so forks, rewinds, stores and files need no following."""

    def __init__(self, model, ids, kept, encoded):
        self.model, self.ids, self.kept, self.encoded, self.exact = model, ids, kept, encoded, {}
        self.key = model, encoded and object(), id(kept)
        cache = self._empty()

        def noting(keys, values, layer_idx, *args, **kwargs):
            self.exact[layer_idx] = keys[0], values[0]
            return DynamicCache.update(cache, keys, values, layer_idx, *args, **kwargs)

        with mock.patch.object(cache, "update", noting):
            self._feed(cache, 0, len(ids))
        stops = {row: stop for rows in forwards for row in rows if (stop := self._stop(row)) > row.start}
        layers = max((len(row.new) for row in stops), default=0)  # an interrupted forward has fewer
        self.stops = {row: stop for row, stop in stops.items() if len(row.new) == layers}

    def _empty(self):
        return DynamicCache(config=self.model.config)

    def _feed(self, cache, start, stop):
        ids = self.ids[None, start:stop]
        if self.encoded is None:
            return self.model(ids, cache=cache, use_cache=True).logits[0]
        cache = EncoderDecoderCache(cache, self._empty())
        return self.model(**self.encoded, decoder_input_ids=ids, cache=cache, use_cache=True).logits[0]

    def _stop(self, row):
        """How far `row` has this text. No rounding reaches the input of the first packed layer."""
        new, exact = row.new[layer := min(row.new)], self.exact.get(layer)
        count = min(new[0].shape[1], len(self.ids) - row.start)
        if count <= 0 or exact is None or [t.shape[::2] for t in new] != [t.shape[::2] for t in exact]:
            return 0
        pairs = ((own[:, :count], whole[:, row.start :][:, :count]) for own, whole in zip(new, exact, strict=True))
        same = torch.stack([_is_near(*pair, NOISE) for pair in pairs]).all(0)
        return 0 if row.survivors and not self.kept else row.start + int(same.cumprod(0).sum())

    def replay(self, row, stop):
        """transformers' cache after `row`'s tokens up to `stop`, and their logits. None if its past is another."""
        if (key := (*self.key, *self.ids[:stop].tolist())) not in row.replays:
            new = {layer: [side[:, : stop - row.start] for side in pair] for layer, pair in row.new.items()}
            own = Row(row.start, row.packing, row.past, new, row.survivors)
            row.replays[key] = next(filter(None, (self._tried(own, stop, *each) for each in self._before(row))), None)
        return row.replays[key]

    def _before(self, row):
        """Each row that `row` may have followed, with the cache that it left. The most like what `row` saw is first."""
        earlier = [own for own, stop in self.stops.items() if own.start < row.start <= stop]
        for own in sorted(earlier, key=partial(_distance, row)):
            if replay := self.replay(own, row.start):
                yield own, copy.deepcopy(replay[0])
        cache = self._empty()
        if row.start:  # a file that was written earlier
            self._feed(cache, 0, row.start)
        yield row, cache

    def _tried(self, row, stop, earlier, cache):
        for layer in row.survivors.keys() - earlier.survivors.keys():  # compression packs them from an exact run
            cache.layers[layer].keys, cache.layers[layer].values = (t[None, :, : row.start] for t in self.exact[layer])
        try:
            with given([[row]], cache, kept=self.kept), _without_dropped() if row.survivors else nullcontext():
                return cache, self._feed(cache, row.start, stop)
        except AssertionError:
            return None


def _distance(row, earlier):
    """By the last token that `row` saw, and then by all, of which some may have been packed in between."""
    last = whole = 0
    for layer, pair in row.past.items():
        for seen, past, new in zip(pair, earlier.past[layer], earlier.new[layer], strict=True):
            left = torch.cat([past, new[:, : row.start - earlier.start]], 1)[:, -seen.shape[1] :]
            errors = (seen - left).square().sum((0, 2))
            last, whole = last + float(errors[-1]), whole + float(errors.sum())
    return round(last, 7), whole
