"""No token is computed or stored twice, on any kind of layer."""

import gc
import weakref

import pytest
import torch

import cachekit
from cachekit import CacheError, PrefixCache, prefill
from cachekit.engine import chunks
from cachekit.memory.span import Columns
from tests import zoo
from tests.helpers import (
    FIVE,
    GROWING,
    KINDS,
    MEMORY,
    as_stock,
    assert_right,
    close,
    every_kind,
    fed,
    forwards,
    left_padded,
    longrope,
    oracle,
    served,
    set_up,
    tiny,
    tokens,
    watching,
)

paged = pytest.mark.parametrize("kind", [kind for kind in KINDS if kind[0] not in GROWING], ids="-".join)


def pages(cache):
    return {page for track in cache.core.pager.tracks for page in track.pages}


@paged
def test_a_fork_costs_its_unfinished_pages_and_its_state(kind):
    model, options, tolerance = set_up(kind)
    state = prefill(model, tokens(1, 200), **options)
    before, forks = pages(state.cache), state.fork(8)
    assert pages(forks.cache) == before and forks.cache.nbytes <= state.cache.nbytes
    forks.step(tokens(1, 8)[0])
    assert len(pages(forks.cache) - before) <= 8 * len(state.cache.core.pager.distinct())
    assert_right(model, forks, tolerance)
    assert_right(model, state, tolerance)


@paged
def test_padding_is_not_fed_and_a_common_beginning_is_fed_once(kind):
    model, options, tolerance = set_up(kind)
    system, first = tokens(1, 40)[0], tokens(1, 20, seed=1)[0]
    tails = [first, first, torch.cat([first[:12], tokens(1, 3, 2)[0]]), tokens(1, 9, 3)[0], first[:0]]
    rows = [torch.cat([system, tail]) for tail in tails] + [tokens(1, 7, 4)[0]]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
    with forwards(model) as seen:
        state = prefill(model, ids, ids > 0, **options)
    assert fed(seen) == 40 + 20 + 3 + 9 + 7
    assert_right(model, state, tolerance)


@pytest.mark.parametrize("name", ["llama", "falcon_h1"])
def test_embeddings_that_begin_alike_are_fed_once(name):
    model, ids, mask = tiny(name), tokens(3, 40), left_padded(40, 0, 0, 4)
    ids[1, :30], ids[2, 4:24] = ids[0, :30], ids[0, :20]
    with forwards(model) as seen:
        state = prefill(model, attention_mask=mask, inputs_embeds=model.get_input_embeddings()(ids))
    assert fed(seen) == 40 + 10 + 16
    state.step(tokens(1, 3)[0])
    close(state.logits, oracle(model, torch.cat([ids, tokens(1, 3).T], 1), state.attention_mask))


@paged
def test_unequal_rows_and_select_compute_nothing_again(kind):
    model, options, tolerance = set_up(kind)
    state = prefill(model, tokens(3, 70), left_padded(70, 0, 9, 30), **options)
    with forwards(model) as seen:
        state.extend(tokens(3, 12, seed=1), left_padded(12, 12, 3, 7))
        state.select([2, 0, 2])
        state.extend(tokens(3, 4, seed=2), left_padded(4, 1, 0, 4))
        assert state.cache.get_seq_length() == 86
    assert fed(seen) == 9 + 5 + 3 + 4
    assert_right(model, state, tolerance)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "packed" in kind[1]], ids="-".join)
def test_a_padded_row_is_packed_as_if_it_were_alone(kind):
    model, options, _ = set_up(kind)
    ids = tokens(2, 90)
    both, alone = prefill(model, ids, left_padded(90, 0, 13), **options), prefill(model, ids[1:, 13:], **options)
    for token in tokens(10, 2):
        both.step(token)
        alone.step(token[1:])
    assert_right(model, both)
    close(both.logits[1:], alone.logits, 0.02)  # the rounding is the subject, and noise in the batch may flip a code
    assert pages(both.cache) and both.inner.last.sequences[1].length == 87


@every_kind
def test_finished_rows_are_not_fed(kind):
    model, options, tolerance = set_up(kind)
    ids = tokens(3, 30)
    state = prefill(model, ids, **options)
    stop = int(state.logits[0].argmax())
    with forwards(model) as seen:
        list(cachekit.decode(state, max_new_tokens=6, eos_token_id=stop))
        _ = state.logits
    assert fed(seen) == int(state.attention_mask[:, 30:].sum()) < 18
    assert_right(model, state, tolerance)


@pytest.mark.parametrize("name", ["llama", "falcon_h1"])
def test_the_patch_feeds_finished_rows_only_where_that_shows(name):
    model, ids = tiny(name), tokens(3, 20, seed=5)
    arguments = {"max_new_tokens": 8, "eos_token_id": int(oracle(model, ids)[0].argmax()), "pad_token_id": 0}
    expected = model.generate(ids, **arguments)
    with served(), forwards(model) as seen:
        assert torch.equal(model.generate(ids, **arguments), expected)
        assert seen[1:] == [(2, 1)] * 7
        model.generate(ids, **arguments, return_dict_in_generate=True, output_logits=True)
        assert seen[9:] == [(3, 1)] * 7


@pytest.mark.parametrize("memory", ["growing", "packed"])
def test_beams_share_the_prompts_pages_and_move_none(memory):
    model, sizes = tiny("llama"), []
    cache = prefill(model, tokens(1, 640), **MEMORY[memory]).cache
    prompt, nbytes = (
        {page for page in pages(cache) if "keys" not in page.shape.fields or memory == "growing"},
        cache.nbytes,
    )

    def check(output):
        assert prompt <= pages(cache)
        sizes.append(cache.nbytes)

    with served(), watching(model, after=check):
        model.generate(tokens(1, 640), cache=cache, num_beams=4, max_new_tokens=12)
    assert len(sizes) == 11 and max(sizes) < 1.5 * nbytes and cache.nbytes == nbytes


@every_kind
def test_memory_goes_back_without_a_garbage_collection(kind):
    model, options, _ = set_up(kind)
    prefill(model, tokens(1, 9), **options)  # whatever the first call keeps
    gc.collect()
    gc.disable()
    try:
        store = PrefixCache(10**8)
        state = store.prefill(model, tokens(2, 80), **options)
        list(cachekit.decode(twin := state.fork(2), max_new_tokens=3))
        with served():
            model.generate(twin.tokens, cache=twin.cache, max_new_tokens=3, num_beams=2)
        held = [own for each in (state, twin) for own in each.inner.cache.core.last_known.sequences]
        alive = [weakref.ref(block) for own in held for block in own.blocks_of_memory]
        del store, state, twin, held
        assert alive and not any(block() for block in alive)
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["mpt", "diffllama"])
def test_a_gathered_copy_goes_before_the_next_layer_gathers(name, monkeypatch):
    state, copies, new_pair = prefill(tiny(name), tokens(1, 40), compile=False), [], Columns.new_pair

    def noting(columns, count):
        assert not any(copy() for copy in copies)
        copies.extend(map(weakref.ref, pair := new_pair(columns, count)))
        return pair

    monkeypatch.setattr(Columns, "new_pair", noting)
    gc.disable()
    try:
        state.step(tokens(1, 1)[0])
    finally:
        gc.enable()
    assert len(copies) == 2 * len(state.cache.layers) and not any(copy() for copy in copies)


def test_a_row_that_has_finished_does_not_keep_the_batchs_state():
    state = prefill(tiny("mamba2"), tokens(8, 9))
    nbytes = state.cache.nbytes
    for _ in cachekit.decode(state, stopping_criteria=[lambda ids, scores: torch.arange(8) < ids.shape[1] - 9]):
        assert state.cache.nbytes <= 3 * nbytes  # the checkpoint after the prompt is one
    assert state.length == 17
    state.select([3])
    assert state.cache.nbytes == nbytes // 8


@pytest.mark.parametrize("name", ["llama", "mistral", "falcon_h1"])
def test_the_store_holds_a_prefix_once_and_takes_padded_batches(name):
    model, store, document = tiny(name), PrefixCache(10**8), tokens(1, 1280)
    ids = torch.cat([document.expand(4, -1), tokens(4, 9, seed=1)], 1)
    store.prefill(model, ids[:1])
    one = store.nbytes
    mask = left_padded(1289, 0, 3, 0, 8).flip(1)
    with forwards(model) as seen:
        state = store.prefill(model, ids, mask)
    assert fed(seen) <= 3 * 9 + 32 and (name == "mistral" or store.nbytes < 1.3 * one)
    assert_right(model, state)
    with forwards(model) as seen:
        store.prefill(model, ids[1:2, :-3])
    assert not seen


def test_prefixes_that_were_computed_apart_are_stored_once():
    model, store, ids = tiny("falcon_h1"), PrefixCache(10**8), tokens(1, 256)
    store.prefill(model, torch.cat([ids, tokens(1, 100, seed=1)], 1))
    state = store.prefill(model, torch.cat([ids[:, :200], tokens(1, 9, seed=2)], 1))
    held = {
        page for entry in store.prefixes._entries for track in entry.sequence.tracks.values() for page in track.pages
    }
    assert store.hits == 0 and len(held) <= 6 + 2
    assert_right(model, store.prefill(model, state.tokens))


@pytest.mark.parametrize(("name", "settings"), [("bart", {}), ("llama4_text", {"floor_scale": 16})])
def test_a_model_that_counts_padding_takes_unequal_rows(name, settings):
    model = zoo.tiny_model(name, **settings)
    state = prefill(model, tokens(3, 14), left_padded(14, 0, 5, 5))
    for token in tokens(6, 3):
        state.step(token)
        assert_right(model, state)


@pytest.mark.parametrize(("name", "settings"), [("bart", {}), ("llama4_text", {"floor_scale": 16})])
@pytest.mark.parametrize("beams", [1, 2])
def test_generate_takes_such_a_models_rows_as_if_each_ran_alone(name, settings, beams):
    model, ids, mask = zoo.tiny_model(name, **settings), tokens(2, 18), left_padded(18, 0, 5)
    options = {"num_beams": beams, "min_new_tokens": 5, **FIVE}
    alone = [model.generate(row, **options).logits for row in (ids[:1], ids[1:, 5:])]
    with served():
        results = model.generate(ids, attention_mask=mask, **options), prefill(model, ids, mask).generate(**options)
    for result in results:
        close(torch.stack(result.logits), torch.cat([torch.stack(own) for own in alone], 1))


def test_such_a_model_is_never_shown_a_states_padding():
    model, ids, mask = tiny("bart"), tokens(1, 18), left_padded(18, 5)
    for options in ({"output_hidden_states": True}, {"prompt_lookup_num_tokens": 2}):
        with pytest.raises(CacheError, match="counts padding"):
            prefill(model, ids, mask).generate(max_new_tokens=2, **options)
    report = as_stock(lambda: model.generate(ids, attention_mask=mask, prompt_lookup_num_tokens=2, **FIVE))
    assert "counts padding" in report.reason
    state = prefill(model, ids, mask)
    with pytest.raises(CacheError, match="counts padding"):
        model(tokens(1, 1), cache=state.cache)
    state.step([4])
    assert_right(model, state)


def test_select_gives_back_what_the_other_rows_had_reserved():
    state = prefill(tiny("llama"), tokens(8, 70), **MEMORY["static"])
    state.select([3])
    assert state.cache.nbytes == prefill(tiny("llama"), tokens(1, 70), **MEMORY["static"]).cache.nbytes


@pytest.mark.parametrize("name", ["mamba2", "deepseek_v32"])
def test_nbytes_is_what_a_state_keeps_alive_after_a_fork(name):
    def alive():
        gc.collect()
        storages = (item.untyped_storage() for item in gc.get_objects() if type(item) is torch.Tensor)
        return sum(
            {storage.data_ptr(): storage.nbytes() for storage in storages if storage.device.type == "cpu"}.values()
        )

    prefill(tiny(name), tokens(1, 4))
    before, state = alive(), prefill(tiny(name), tokens(4, 200), left_padded(200, 0, 9, 99, 150))
    state.fork(2)
    assert alive() - before == pytest.approx(state.cache.nbytes, abs=12_000)  # tokens and logits


def test_rows_cross_longropes_threshold_each_by_itself():
    model = longrope(16)
    state = prefill(model, tokens(2, 18), left_padded(18, 0, 4))
    with forwards(model) as seen:
        for token in tokens(4, 2):
            state.step(token)
    assert fed(seen) == 4 + 3 + 17
    assert_right(model, state)


@every_kind
def test_a_row_that_was_rewound_into_its_padding_has_no_logits_until_it_is_extended(kind, tmp_path):
    model, options, tolerance = set_up(kind)
    state = prefill(model, tokens(2, 30), left_padded(30, 0, 20), **options)
    state.rewind(15)
    state.save(tmp_path / "state")
    state = cachekit.load(tmp_path / "state", model)
    assert state.logits[1].isnan().all()
    close(state.logits[:1], oracle(model, state.tokens[:1]), tolerance)
    new, mask = tokens(2, 3), left_padded(18, 0, 15)
    found = model(
        new,
        attention_mask=mask[:, -3:] if kind[0] == "mamba" else mask,
        position_ids=(mask.cumsum(1) - 1)[:, -3:],
        cache=state.fork().cache,
    ).logits[:, -1]
    close(found, oracle(model, torch.cat([state.tokens, new], 1), mask), tolerance)
    with pytest.raises(CacheError, match="Row 1 has no tokens"):
        cachekit.decode(state)
    state.extend(tokens(2, 3))
    assert_right(model, state, tolerance)


@paged
def test_an_accelerator_pads_short_prompts_within_bounds_and_stores_no_padding(kind, monkeypatch):
    monkeypatch.setattr(chunks, "UNPADDED_DEVICES", set())
    monkeypatch.setattr(chunks, "ACCELERATOR_FORWARD", 40)
    model, options, tolerance = set_up(kind)
    with forwards(model) as seen:
        state = prefill(model, tokens(5, 90), left_padded(90, 0, 80, 20, 85, 89), prefill_chunk_size=100, **options)
    assert seen == [(2, 90), (3, 10)]
    assert [own.length for own in state.inner.last.sequences] == [90, 10, 70, 5, 1]
    state.step(tokens(1, 5)[0])
    assert_right(model, state, tolerance)
