"""Each operation of a cache, on each kind of layer, through bare `model(...)` calls."""

import copy

import pytest
import torch

import cachekit
from cachekit import CacheError
from tests.helpers import GROWING, KINDS, MEMORY, close, every_kind, left_padded, logits_along, oracle, set_up, tokens


def feed(model, cache, ids, steps):
    return torch.cat([model(step, cache=cache, use_cache=True).logits for step in ids.split(steps, 1)], 1)


def filled(kind, rows=2, length=70):
    model, options, tolerance = set_up(kind)
    cache, ids = cachekit.prepare_cache(model, **options), tokens(rows, length + 20)
    feed(model, cache, ids[:, :length], [length - 2, 1, 1])
    return model, cache, ids, tolerance


@pytest.mark.slow
@every_kind
def test_steps_of_any_size_match_the_oracle(kind):
    model, options, tolerance = set_up(kind)
    steps = [1, 5, 1, 30, 3, *[1] * 20, 16, 17, 9, 2, *[1] * 6]
    ids = tokens(2, sum(steps))
    found = feed(model, cachekit.prepare_cache(model, **options), ids, steps)
    close(found, torch.stack([logits_along(model, row) for row in ids]), tolerance)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "packed" in kind[1]], ids="-".join)
def test_the_packed_kinds_pack_every_layer_that_attends(kind):
    pager = filled(kind)[1].core.pager
    tracks = [track for layer, group in pager.groups.items() if not pager.kinds[layer].stream for track in group.tracks]
    assert tracks and all(track.packed for track in tracks)


@every_kind
def test_rows_can_be_selected_repeated_and_reordered(kind):
    model, cache, ids, tolerance = filled(kind, rows=3)
    cache.batch_select_indices(torch.tensor([2, 0]))
    cache.batch_repeat_interleave(2)
    cache.reorder_cache(torch.tensor([3, 0, 0, 1]))
    ids = ids[[0, 2, 2, 2], :71]
    assert cache.batch_size == 4
    close(feed(model, cache, ids[:, 70:], 1)[:, -1], oracle(model, ids), tolerance)


@every_kind
@pytest.mark.parametrize("rows", [1, 2, 3])
def test_reset_takes_any_batch(kind, rows):
    model, cache, _, tolerance = filled(kind)
    cache.reset()
    assert cache.get_seq_length() == 0
    ids = tokens(rows, 30, seed=1)
    close(feed(model, cache, ids, [28, 1, 1])[:, -1], oracle(model, ids), tolerance)


@every_kind
def test_a_deep_copy_is_independent(kind):
    model, cache, ids, _ = filled(kind)
    twin = copy.deepcopy(cache)
    first = feed(model, cache, ids[:, 70:], 5)
    assert torch.equal(feed(model, twin, ids[:, 70:], 5), first)


@pytest.mark.slow
@every_kind
@pytest.mark.parametrize("count", [0, 1, 5, 40, 70])
def test_crop_is_exact_or_changes_nothing(kind, count):
    model, cache, ids, tolerance = filled(kind)
    try:
        cache.crop(-count)
    except CacheError:
        assert count not in (0, 70) and kind[0] not in ("full", "latent", "indexed")
        count = 0
    assert cache.get_seq_length() == 70 - count
    close(feed(model, cache, ids[:, 70 - count : 73 - count], 1)[:, -1], oracle(model, ids[:, : 73 - count]), tolerance)


@every_kind
def test_bad_calls_change_nothing(kind):
    model, cache, ids, tolerance = filled(kind)
    for call, message in [
        (lambda: cache.crop(-71), "holds 70"),
        (lambda: cache.crop(3), "negative"),
        (lambda: cache.batch_select_indices(torch.tensor([2])), "batch of 2"),
        (lambda: cache.batch_repeat_interleave(0), "at least 1"),
    ]:
        with pytest.raises(CacheError, match=message):
            call()
    close(feed(model, cache, ids[:, 70:71], 1)[:, -1], oracle(model, ids[:, :71]), tolerance)


@every_kind
def test_overflow_names_both_sizes_and_leaves_the_cache_usable(kind):
    model, options, tolerance = set_up(kind)
    cache, ids = cachekit.prepare_cache(model, **{**options, "max_cache_len": 6}), tokens(1, 8)
    feed(model, cache, ids[:, :5], 5)
    with pytest.raises(CacheError, match="may hold 6 tokens and this call needs 8"):
        feed(model, cache, ids[:, 5:], 3)
    close(feed(model, cache, ids[:, 5:6], 1)[:, -1], oracle(model, ids[:, :6]), tolerance)
    with pytest.raises(CacheError, match="needs 7"):
        feed(model, cache, ids[:, 6:7], 1)


@every_kind
def test_grad_and_inference_modes_can_be_mixed(kind):
    model, options, tolerance = set_up(kind)
    cache, ids = cachekit.prepare_cache(model, **options), tokens(1, 40)
    with torch.inference_mode(kind[0] not in GROWING):
        feed(model, cache, ids[:, :30], 30)
    with torch.enable_grad():
        feed(model, cache, ids[:, 30:39], [8, 1])
    if kind[0] not in GROWING:
        cache = copy.deepcopy(cache)
    close(feed(model, cache, ids[:, 39:], 1)[:, -1], oracle(model, ids), tolerance)


@every_kind
def test_unpatched_generate_takes_the_cache(kind):
    model, options, tolerance = set_up(kind)
    ids, mask = tokens(2, 60), left_padded(60, 0, 13)
    arguments = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    result = model.generate(ids, attention_mask=mask, cache=cachekit.prepare_cache(model, **options), **arguments)
    close(result.logits[-1], oracle(model, result.sequences[:, :-1], left_padded(65, 0, 13)), tolerance)


@pytest.mark.parametrize(
    "kind", [k for k in KINDS if "max_cache_len" in MEMORY[k[1]] and k[0] not in GROWING], ids="-".join
)
def test_a_reserved_cache_is_as_large_as_planned_from_its_first_token_to_its_last(kind):
    model, options, _ = set_up(kind)
    cache, planned = (
        cachekit.prepare_cache(model, **options),
        cachekit.plan_cache(model.config, batch_size=3, **options),
    )
    for count in [2, 1, 300, 90, *[1] * 7]:
        feed(model, cache, tokens(3, count), count)
        assert cache.nbytes == planned.nbytes
    assert cachekit.prefill(model, tokens(3, 9), **options).cache.nbytes == planned.nbytes
