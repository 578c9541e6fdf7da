import copy
import gc
import pickle
from random import Random
from types import SimpleNamespace

import pytest
import torch

import cachekit
from cachekit import Batcher, CacheError
from cachekit.engine import reread
from cachekit.kernels import compiler
from tests import zoo
from tests.api.test_files import rewrite
from tests.batching.helpers import Meter, ids, words
from tests.helpers import (
    KINDS,
    LOGITS,
    MAIN_KINDS,
    Counting,
    assert_as_near_as,
    assert_right,
    close,
    failing,
    forwards,
    left_padded,
    longrope,
    options_for,
    oracle,
    served,
    set_up,
    steer,
    tiny,
    tokens,
    watching,
)
from tests.masked import assert_masked, choices, masked_logits, stored

REFUSED = {
    "sliding": "no layer keeps every token",
    "mamba": "no layer keeps every token",
    "latent": "alters its cached keys",
    "indexed": "indexer",
    "compressed": "indexer",
    "stock": "transformers' own layers",
    "hybrid-sliding": "bias or a mask",
}
SERVED = [kind for kind in MAIN_KINDS if kind[0] not in REFUSED]
every_served_kind = pytest.mark.parametrize("kind", SERVED, ids="-".join)
ENDLESS = {"eos_token_id": None}


def compressed(model, *inputs, keep=0.4, **options):
    state = cachekit.prefill(model, *(inputs or [tokens(1, 150)]), **options)
    with choices() as kept:
        state.compress(keep, tokenizer=words())
    return state, kept


@pytest.mark.slow
@every_served_kind
def test_every_operation_matches_a_forward_that_masks_the_same_entries(kind, tmp_path):
    model, options, _ = set_up(kind)
    state, kept = compressed(model, tokens(2, 120), left_padded(120, 0, 29), **options)
    first = state.logits
    for seed, count in enumerate([1, 3, 30, 1]):
        state.extend(tokens(2, count, seed), left_padded(count, 0, count // 2))
        assert_masked(model, state, kept)
    assert (state.logits - oracle(model, state.tokens, state.attention_mask)).abs().max() > 0.01
    (state := state.fork(2)).select([3, 0, 1])
    kept = [kept[1], kept[0], kept[0]]
    state.save(tmp_path / "state")
    loaded = cachekit.load(tmp_path / "state", model)
    for each in (state, loaded):
        list(cachekit.decode(each, max_new_tokens=10, **ENDLESS))
    assert loaded.tokens.equal(state.tokens)
    close(loaded.logits, state.logits, 1e-5)
    for each in (state, loaded):
        assert_masked(model, each, kept)
        each.rewind(123)
        assert_masked(model, each, kept)
        each.rewind(120)
        assert each.logits.equal(first[[1, 0, 0]])
        with pytest.raises(CacheError, match="first 120 columns are compressed"):
            each.rewind(119)
        each.step([5, 6, 7])
        assert_masked(model, each, kept)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_operations_does_too(seed, tmp_path):
    random = Random(seed)
    model, length = tiny(random.choice(["llama", "gemma2", "falcon_h1"])), random.randint(21, 140)
    pad, keep = random.randrange(length), random.uniform(0.05, 0.95)
    state, kept = compressed(model, tokens(2, length, seed), left_padded(length, 0, pad), keep=keep)
    for turn in range(10):
        count, rows = random.choice([1, 1, 2, 16, 17, 70]), [random.randrange(2), random.randrange(2)]
        match random.choice(["extend", "extend", "select", "rewind", "save"]):
            case "extend":
                state.extend(tokens(2, count, turn), left_padded(count, 0, random.randrange(count)))
            case "select":
                (state := state.fork()).select(rows)
                kept = [kept[row] for row in rows]
            case "rewind":
                state.rewind(random.randint(length, state.length))
            case "save":
                state.save(tmp_path / "state")
                state = cachekit.load(tmp_path / "state", model)
        assert_masked(model, state, kept)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind[0] in REFUSED], ids="-".join)
def test_what_cannot_take_it_is_refused_with_the_reason(kind):
    model, options, tolerance = set_up(kind)
    state = cachekit.prefill(model, tokens(1, 60), **options)
    with pytest.raises(CacheError, match=REFUSED[kind[0]]):
        state.compress(0.5)
    state.step([5])
    assert_right(model, state, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("bits", [8, 4, 2])
def test_survivors_are_packed_once_from_exact_keys(bits, kernels, monkeypatch):
    if not kernels:
        monkeypatch.setattr(compiler, "kernel_for", lambda variant: None)
    config = {"nbits": bits, "q_group_size": 16, "residual_length": 64}
    state, (kept,) = compressed(model := tiny("llama"), cache_implementation="quantized", cache_config=config)
    plain, (same,) = compressed(model)
    assert all(kept[layer].equal(same[layer]) for layer in same)
    rounded, exact = stored(state, kept), cachekit.prefill(model, tokens(1, 150)).cache
    for layer, (keys, _) in rounded.items():
        expected = exact.layers[layer].keys[0]
        step = (expected.amax(1, True) - expected.amin(1, True)) / (2**bits - 1)
        assert 0.1 < ((keys - expected).abs() / step)[kept[layer]].mean() < 0.4
    for count in (1, 3, 20):
        state.extend(tokens(1, count, count))
        close(state.logits[0], masked_logits(model, state.tokens, kept, rounded)[-1], 4e-3)
    assert state.cache.nbytes < plain.cache.nbytes


def test_scores_are_the_squared_attention_that_an_entry_gets_when_the_text_is_repeated():
    model, text = zoo.tiny_model("llama"), ids(100)
    model.set_attn_implementation("eager")
    state = cachekit.prefill(model, [text])
    with choices() as seen:
        state.compress(0.5)
    weights = model(torch.tensor([text + text]), output_attentions=True).attentions
    scores = torch.stack([own[0, :, 100:, :100].unflatten(0, (2, -1)).square().sum((1, 2)) for own in weights])[
        ..., 4:-16
    ]
    kept = torch.stack(list(seen[0].values()))
    assert kept[..., :4].all() and kept[..., -16:].all() and int(kept.sum()) == kept.numel() // 2
    assert scores[kept[..., 4:-16]].min() >= scores[~kept[..., 4:-16]].max() - 1e-5
    assert len(set(kept.sum(2).flatten().tolist())) > 1


def test_a_long_text_is_repeated_in_chunks_each_after_the_text_alone(monkeypatch):
    monkeypatch.setattr(reread, "CHUNK", 40)
    model, starts = tiny("llama"), []
    state = cachekit.prefill(model, tokens(1, 150))
    with watching(model, lambda _, given: starts.append(int(given["position_ids"][0, 0]))), forwards(model) as seen:
        state.compress(0.4)
    assert set(starts) == {150} and [count for _, count in seen] == [2, 40, 48, 48, 38, 1]


@pytest.mark.parametrize("memory", ["growing", "static"])
def test_the_rest_is_really_freed(memory, monkeypatch):
    options = {"cache_implementation": "static", "max_cache_len": 480} if memory == "static" else {}
    meter, state = Meter(monkeypatch), cachekit.prefill(tiny("llama"), tokens(1, 480), **options)
    before = meter.now
    (state := state.fork(3)).compress(0.3)
    gc.collect()
    assert 0.3 * before < meter.now == state.cache.nbytes < 0.35 * before


def test_generate_scores_and_a_batcher_read_it():
    (state, (kept,)), model = compressed(tiny("llama")), tiny("llama")
    text = state.tokens[0].tolist()

    def expected(new):
        return masked_logits(model, text + new, kept)[149:-1]

    for options in ({}, {"prompt_lookup_num_tokens": 3, "max_matching_ngram_size": 1}):
        result = state.generate(max_new_tokens=8, **options, **ENDLESS, **LOGITS)
        close(torch.cat(result.logits), expected(result.sequences[0, 150:].tolist()))
    new = ids(20, 3)
    close(state.score([new])[0], expected(new).log_softmax(1)[range(20), new])
    with served() as patch:
        result = model.generate(
            torch.tensor([text + new]), cache=state.fork().cache, max_new_tokens=5, prompt_lookup_num_tokens=3, **LOGITS
        )
    close(torch.cat(result.logits), expected(result.sequences[0, 150:].tolist())[20:])
    assert patch.calls[-1].reused == 150
    beams = state.generate(max_new_tokens=4, num_beams=2, output_scores=True, length_penalty=0.0, **ENDLESS, **LOGITS)
    close(beams.sequences_scores[0], state.score(beams.sequences[:, 150:]).sum())
    batcher = Batcher(model, max_new_tokens=6, **ENDLESS)
    small, whole = batcher.add(state, logprobs=0), batcher.add(text, logprobs=0)
    with forwards(model) as seen:
        batcher.run()
    assert seen[-1] == (2, 1)
    close(torch.tensor(small.logprobs), expected(small.tokens).log_softmax(1)[range(6), small.tokens])
    close(torch.tensor(whole.logprobs), cachekit.score(model, [(text, whole.tokens)])[0].logprobs)
    tight = Batcher(model, max_bytes=cachekit.plan_cache(model, length=150).nbytes - 1, max_new_tokens=6, **ENDLESS)
    assert list(tight.add(state)) == small.tokens


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["growing", "packed"])
def test_it_compiles(memory):
    compiler, model = Counting(), tiny("gemma2")
    state, kept = compressed(model, compile=True, compile_config=compiler.config, **options_for(memory))
    list(cachekit.decode(state, max_new_tokens=6, **ENDLESS))
    assert_masked(model, state, kept)
    assert compiler.runs >= 5


def test_it_never_answers_an_ordinary_lookup():
    model, store = tiny("llama"), cachekit.PrefixCache(1e8)
    (state := store.prefill(model, tokens(1, 150))).compress(0.3)
    state.extend(tokens(1, 30, 1))
    store.clear()
    with served(prefix_cache=store):
        state.generate(max_new_tokens=2)
        list(Batcher(model, prefix_cache=store).add(state, max_new_tokens=2))
    inner, profile = state.inner, state.inner.engine.profile
    store.prefixes.keep(profile, inner.last, store.prefixes.key(profile, inner.cache, inner.last.identity, None))
    assert_right(model, store.prefill(model, state.tokens))
    assert store.tokens_reused == 0
    with pytest.warns(UserWarning, match="computed anew and held whole"):
        assert_right(model, cachekit.prefill(model, state.tokens[:, :100], cache=state.cache))


def test_a_second_time_keeps_that_share_of_all_tokens():
    state, _ = compressed(model := tiny("gemma2"), keep=0.2)
    state.extend(tokens(1, 50, 1))
    with choices() as kept:
        state.compress(0.5)
    state.step([5])
    assert_masked(model, state, kept)
    state.compress(1)
    assert_right(model, state)


def test_bare_calls_and_copies_read_it_or_refuse():
    (state, (kept,)), model, new = compressed(tiny("llama")), tiny("llama"), tokens(1, 20, 1)
    expected = masked_logits(model, torch.cat([state.tokens, new], 1), kept)[150:]
    for cache in (copy.deepcopy(state.cache), pickle.loads(pickle.dumps(state.fork().cache))):
        close(model(new[:, :2], cache=cache).logits[0], expected[:2])
        cache.crop(-2)
        close(model(new, cache=cache, attention_mask=torch.ones(1, 170)).logits[0], expected)
    hiding = torch.ones(1, 151).index_fill(1, torch.tensor([70]), 0)
    with pytest.raises(CacheError, match="hides or weighs"):
        model(new[:, :1], cache=state.cache, attention_mask=hiding)
    with pytest.raises(CacheError, match="its own number of keys"):
        _ = state.cache.layers[0].keys
    with pytest.raises(CacheError, match="are compressed"):
        state.cache.crop(-1)
    with pytest.raises(CacheError, match="compressed tokens anew"):
        state.generate(max_new_tokens=1, output_hidden_states=True)
    state.extend(new)
    close(state.logits[0], expected[-1])


@pytest.mark.parametrize("length", [1, 3, 19])
@pytest.mark.parametrize("memory", ["growing", "packed"])
def test_a_short_text_keeps_everything(length, memory, tmp_path):
    state, kept = compressed(model := tiny("llama"), tokens(1, length), keep=0.01, **options_for(memory))
    assert all(own.all() for own in kept[0].values())
    for count in (1, 30, 1):
        state.save(tmp_path / "state")
        (state := cachekit.load(tmp_path / "state", model)).extend(tokens(1, count, 1))
        assert_masked(model, state, kept)


def test_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        state, kept = compressed(model := tiny("llama"), tokens(1, 60))
        state.extend(tokens(1, 20, 1))
        plain = masked_logits(model, state.tokens, kept[0])[-1]
    assert_as_near_as(state.logits[0], plain, masked_logits(model, state.tokens, kept[0])[-1])


@pytest.mark.parametrize("tokenizer", ["gpt2", 5, SimpleNamespace(encode=lambda text, **options: [10**6])])
def test_the_tokenizer_must_be_the_models(tokenizer):
    with pytest.raises(CacheError, match="tokenizer"):
        cachekit.prefill(tiny("llama"), tokens(1, 9)).compress(0.5, tokenizer=tokenizer)


def test_a_failure_loses_nothing():
    state = cachekit.prefill(model := tiny("falcon_h1"), tokens(1, 60))
    for forward in range(3):
        with failing(model, forward), pytest.raises(KeyboardInterrupt):
            state.compress(0.5)
    state.step([5])
    assert_right(model, state)


def hooked():
    (model := zoo.tiny_model("llama")).model.layers[0].register_forward_hook(steer)
    return model


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: tiny("llama"), {"cache_config": {"rolling_length": 99}}, "rolling"),
        (lambda: tiny("bloom"), {}, "attention code of its own"),
        (lambda: zoo.tiny_special_model("t5"), {}, "encoder"),
        (lambda: zoo.tiny_model("gpt2", max_position_embeddings=64), {}, "positions left"),
        (lambda: longrope(100), {}, "passes 100 tokens"),
        (hooked, {}, "hook"),
    ],
)
def test_other_refusals(build, options, message):
    with pytest.raises(CacheError, match=message):
        cachekit.prefill(build(), tokens(1, 60), **options).compress(0.5)


@pytest.mark.parametrize("keep", [0, -1, 1.5, 30, float("nan"), True, "0.3", None])
def test_keep_is_a_share(keep):
    with pytest.raises(CacheError, match="keep is the share"):
        cachekit.prefill(tiny("llama"), tokens(1, 9)).compress(keep)


@pytest.mark.parametrize("name", ["counts", "pages"])
def test_a_file_whose_survivors_do_not_fit_is_damaged(name, tmp_path):
    def change(header, tensors):
        (part,) = header["entries"][0]["tracks"][0]["runs"]["survivors"]["pages"]
        own = tensors[key := f"parts/{part}/{name}"]
        tensors[key] = own + 40 if name == "counts" else own[1:].clone()

    compressed(tiny("llama"))[0].save(path := tmp_path / "state")
    rewrite(path, change)
    with pytest.raises(CacheError, match="damaged"):
        cachekit.load(path, tiny("llama"))
