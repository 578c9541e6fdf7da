"""Guesses save forwards and change nothing else."""

import pickle
from random import Random
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import cachekit
from cachekit import Batcher, CacheError, PrefixCache, decode, prefill
from cachekit.engine.guesses import GAP, Corpus, Trail, text_of
from cachekit.graphs.replay import replays_of
from cachekit.graphs.stepper import Stepper
from tests import zoo
from tests.helpers import (
    KINDS,
    LOGITS,
    PACKED,
    as_stock,
    assert_right,
    close,
    left_padded,
    longrope,
    lora,
    served,
    set_up,
    tiny,
    tokens,
)

NO_END = {"eos_token_id": None}


def steps_of(state):
    return state.inner.engine.tally.steps


def follow(state, ids):
    """The logits after each column."""
    return torch.stack([(state.step(column), state.logits)[1] for column in ids.T])


def guessing(model, text=None, **options):
    """A state that has answers for the tokens that are returned with it."""
    text = tokens(1, 30) if text is None else text
    state = prefill(model, torch.cat([text, text[:, :20]], 1), **{"lookahead": True} | options)
    follow(state, text[:, 20:22])
    return state, text[:, 22:]


class Forcing:
    """A processor that makes each row give these tokens."""

    def __init__(self, ids):
        self.columns = iter(ids.T)

    def __call__(self, history, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, next(self.columns)[:, None], 0.0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [own for own in KINDS if own[1] != "static" or own[0] == "hybrid"], ids="-".join)
def test_every_kind_gives_the_oracles_logits_after_right_and_wrong_guesses(kind):
    model, memory, tolerance = set_up(kind)
    if kind[0] == "stock":
        with pytest.raises(CacheError, match="lookahead=True cannot be honoured"):
            prefill(model, tokens(1, 4), lookahead=True)
        return
    text = tokens(1, 44)
    state = prefill(model, torch.cat([text, text[:, :20]], 1), lookahead=True, **memory)
    text[0, 29] = 2
    for place, column in enumerate(text.T[20:38], 20):
        state.step(column)
        if place in (22, 28, 29, 37):
            assert_right(model, state, tolerance)
    assert steps_of(state) < 16 and state.tokens[0, -18:].tolist() == text[0, 20:38].tolist()


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text", "lfm2", "mamba2"])
def test_steps_with_guesses_are_replayed(name):
    state, rest = guessing(tiny(name))
    follow(state, rest)
    tally = state.inner.engine.tally
    assert tally.replayed == tally.steps < 8
    constants = [own for replay in replays_of(tiny(name)).values() for own in replay.graph.program._constants]
    assert (
        sum(own.nbytes() for own in constants if own is not None) < 1 << 19
    )  # no mask of a direct step's width is built
    assert_right(tiny(name), state)


WIDE = {"hidden_size": 128, "intermediate_size": 200, "head_dim": 32}
SAME_BITS = {
    "full": ("llama", {"num_key_value_heads": 4, "num_attention_heads": 4}, {}),
    "sliding": ("mistral", {"window": 530}, {}),
    "latent, experts": ("deepseek_v3", {"num_hidden_layers": 2, "head_dim": 8}, {}),
    "packed": ("qwen3", {}, {"cache_implementation": "quantized"}),
    "packed-sliding": ("gemma2", {"window": 530}, {"cache_implementation": "quantized", "cache_config": PACKED}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", SAME_BITS)
def test_a_token_has_the_same_bits_whatever_else_is_in_its_step(case):
    name, config, memory = SAME_BITS[case]
    dtype = torch.float32 if case in ("full", "packed-sliding") else torch.bfloat16  # the first hides no rounding
    model, text = zoo.tiny_model(name, max_position_embeddings=2048, **WIDE | config).to(dtype), tokens(1, 500)
    ids, rest = torch.cat([text, text[:, :20]], 1), text[:, 20:60]
    alone = follow(plain := prefill(model, ids, lookahead=False, **memory), rest)
    assert plain.inner.engine.stepper.is_invariant
    with mock.patch("cachekit.engine.costs._AVX2", 8), mock.patch("cachekit.engine.costs._AVX512", 8):
        state = prefill(model, ids, lookahead=True, **memory)
        assert torch.equal(follow(state, rest), alone) and steps_of(state) < 25
    batch = prefill(model, ids, lookahead=False, **memory).fork(7)
    batch.extend(tokens(7, 6, 1), left_padded(6, 6, 5, 4, 3, 2, 1, 0))
    assert torch.equal(follow(batch, torch.cat([rest, tokens(6, 40, 2)]))[:, :1], alone)


def test_both_arrangements_of_the_kernels_keep_the_bits(registers):
    model, text = zoo.tiny_model("mistral", window=40, num_hidden_layers=1), tokens(1, 50)
    (state, rest), (plain, _) = guessing(model, text), guessing(model, text, lookahead=False)
    assert torch.equal(follow(state, rest[:, :8]), follow(plain, rest[:, :8])) and steps_of(state) < steps_of(plain)


def test_the_default_guesses_once_that_would_have_paid_for_a_recording():
    model, text = zoo.tiny_model("llama"), tokens(1, 100)
    counts = []
    for options in ({}, {}, {"compile": False}, {"lookahead": False}):
        follow(state := prefill(model, torch.cat([text, text[:, :20]], 1), **options), text[:, 20:])
        counts.append(steps_of(state))
    assert counts[1] < counts[0] < counts[2] == counts[3] == 80


def test_the_default_stops_guessing_if_such_a_step_is_not_replayed():
    with (
        mock.patch("cachekit.engine.costs._DEAREST_RECORDING", 0),
        mock.patch.object(Stepper, "_is_worth_recording", lambda stepper, tokens: tokens == 1),
    ):
        state, rest = guessing(tiny("llama"), lookahead=None)
        follow(state, rest.repeat(1, 4))
    assert steps_of(state) == state.inner.engine.tally.replayed + 1


def test_it_backs_off_when_guesses_fail_and_when_rows_fill_the_step():
    state, seen = prefill(tiny("llama"), tokens(1, 300) % 40 + 3, lookahead=True), []
    with mock.patch.object(type(engine := state.inner.engine), "_fed_ahead", lambda *args: seen.append(args)):
        follow(state, tokens(1, 100, 1) % 40 + 3)
        assert len(seen) < 25 and engine.tally.steps == 100
        seen.clear()
        guessing(tiny("llama"), tokens(1, 30).repeat(9, 1))
        assert not seen


def test_rows_of_unequal_length_save_forwards_while_all_are_right():
    model, text = tiny("mistral"), tokens(2, 30)
    state = prefill(model, torch.cat([text, text[:, :20]], 1), left_padded(50, 0, 3), lookahead=True)
    text[1, 26] = 2
    for column in text.T[20:]:
        state.step(column)
        assert_right(model, state)
    assert steps_of(state) < 10


def test_nothing_shows_a_token_that_was_not_asked_for(tmp_path):
    model = tiny("falcon_h1")
    (state, rest), (plain, _) = guessing(model), guessing(model, lookahead=False)
    assert state.tokens.tolist() == plain.tokens.tolist() and state.cache.get_seq_length() == 52
    close(state.cache.layers[0].keys, plain.cache.layers[0].keys)
    close(state.cache.layers[0].recurrent_states[0], plain.cache.layers[0].recurrent_states[0])
    assert pickle.loads(pickle.dumps(state.cache)).get_seq_length() == 52
    state.save(tmp_path / "state")
    for own in (cachekit.load(tmp_path / "state", model), state.fork(), state):
        own.step(torch.tensor([2]))
        own.step(rest[:, 0])
        assert_right(model, own)


def test_any_mix_of_forks_rewinds_and_guesses_matches_the_oracle():
    model, random, text = tiny("mistral"), Random(0), tokens(1, 12)[0].tolist()
    states = [prefill(model, torch.tensor([text * 3]), lookahead=True)]
    for _ in range(150):
        state, draw = random.choice(states[-3:]), random.random()
        if draw < 0.08:
            states.append(state.fork())
        elif draw < 0.12:
            state.rewind(state.length - random.randint(1, 3))
        elif draw < 0.16:
            state.select([0] * random.randint(1, 2))
        else:
            ids = [text[state.length % 12] if random.random() < 0.9 else 2 for _ in state.tokens]
            state.step(torch.tensor(ids))
        assert_right(model, state)
    for state in states:
        state.step(torch.tensor([2] * len(state.tokens)))
        assert_right(model, state)


def double_the_head(model):
    model.lm_head.weight.data.mul_(2)


def hook_the_head(model):
    model.lm_head.register_forward_hook(lambda module, args, output: output * 2)


@pytest.mark.filterwarnings("ignore:The model's")
@pytest.mark.parametrize("change", [double_the_head, hook_the_head])
def test_a_changed_model_gets_no_answer_from_before(change):
    state, rest = guessing(model := zoo.tiny_model("llama", tie_word_embeddings=False))
    change(model)
    state.step(rest[:, 0])
    assert steps_of(state) == 3
    assert_right(model, state)


@pytest.mark.filterwarnings("ignore:The model's")
def test_nor_does_an_adapter_autocast_or_a_mode():
    model = lora()
    state, rest = guessing(model)
    with torch.autocast("cpu"), pytest.raises(CacheError, match="another dtype"):  # as with no lookahead
        state.step(rest[:, 0])
    for block in (lambda: FlopCounterMode(display=False), model.disable_adapter):
        state, rest = guessing(model)
        with block():
            state.step(rest[:, 0])
        assert steps_of(state) == 3
    state, rest = guessing(model)
    state.step(rest[:, 0])
    assert steps_of(state) == 2


def test_a_hook_never_sees_a_guess():
    state, rest = guessing(model := zoo.tiny_model("llama"))
    seen = []
    model.model.norm.register_forward_hook(lambda module, args, output: seen.append(output.shape[1]))
    follow(state, rest)
    assert seen == [1] * 8


def test_a_guess_that_overflows_spoils_nothing():
    model, text = zoo.tiny_model("llama", tie_word_embeddings=False), tokens(1, 30)
    model.model.embed_tokens.weight[2] = torch.inf
    state = prefill(model, torch.cat([text, text[:, :20]], 1), lookahead=True)
    with mock.patch.object(Trail, "guesses", lambda trail: iter([(2, 1.0)] * 15)):
        follow(state, text[:, 20:23])
    assert steps_of(state) == 5
    assert_right(model, state)


@pytest.mark.parametrize("options", [{"cache_implementation": "static", "max_cache_len": 53}, {}])
def test_a_guess_stops_at_a_limit(options):
    model = tiny("llama") if options else zoo.tiny_model("gpt2", n_positions=53, max_position_embeddings=53)
    state, rest = guessing(model, **options)
    state.step(rest[:, 0])
    assert_right(model, state)


def test_placeholders_and_foreign_ids_are_never_guessed():
    for middle in (7, -1, 500):
        trail = Trail.of(Corpus(), text_of(np.array([3, 4, 5, middle, 6, 3, 4]), 100, [7]))
        assert [token for token, _ in trail.guesses()] == [5]
    assert Trail.of(Corpus(), text_of(np.array([0xD800, 1, 0xD800]), 1 << 18, [])).guess != GAP


def test_a_summary_guesses_from_its_source():
    model, source = zoo.tiny_special_model("t5"), tokens(1, 30)
    state = prefill(model, source, lookahead=True)
    found = follow(state, source)[-1]
    close(found, model(input_ids=source, decoder_input_ids=state.tokens, use_cache=False).logits[:, -1])
    with served(lookahead=True) as patch:
        model.generate(source, max_new_tokens=30, logits_processor=[Forcing(source)], **NO_END)
    assert steps_of(state) < 20 and patch.calls[0].steps < 20


def test_a_reply_serves_forks_of_its_prompt_and_its_scope_and_nobody_else():
    model, store, reply = tiny("llama"), PrefixCache(1e8), tokens(1, 30, 1)

    def steps(state):
        before = steps_of(state)
        follow(state, reply)
        return steps_of(state) - before

    root = prefill(model, tokens(1, 5), lookahead=True)
    first, second, stranger = root.fork(), root.fork(), root.fork()
    stranger.extend(tokens(1, 3, 2))
    assert steps(first) == steps(stranger) == 30 and steps(second) < 20

    def in_scope(name, seed):
        with store.scope(name):
            return steps(store.prefill(model, tokens(1, 5, seed), lookahead=True))

    assert in_scope("a", 3) == in_scope("b", 4) == 30 and in_scope("a", 5) < 20
    assert [steps(store.prefill(model, tokens(1, 5), lookahead=True)) for _ in range(2)] == [30, 30]


def test_a_batchers_requests_guess_only_from_their_own_text():
    model, reply = tiny("llama"), tokens(1, 30, 1)
    batcher, counts = Batcher(model, lookahead=True, max_new_tokens=30, **NO_END), []
    for prompt in (tokens(1, 5), tokens(1, 5, 2), reply):
        before, request = (
            batcher.scheduler.engine.tally.steps,
            batcher.add(prompt, logits_processor=[Forcing(reply)], logprobs=0),
        )
        batcher.run()
        counts.append(batcher.scheduler.engine.tally.steps - before)
    expected = model(reply.repeat(1, 2)).logits[0, 29:-1].log_softmax(1).gather(1, reply.T)[:, 0]
    close(torch.tensor(request.logprobs), expected)
    assert counts[:2] == [29, 29] and counts[2] < 20


@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "top_k": 2, "temperature": 0.3}])
def test_generate_and_decode_give_stocks_tokens_for_a_seed(sampling):
    model, ids = tiny("llama"), tokens(1, 6)
    options = {"max_new_tokens": 40, "suppress_tokens": list(range(5, zoo.VOCAB)), **NO_END, **sampling}
    call = as_stock(lambda: model.generate(ids, **options, **LOGITS), lookahead=True)
    assert call.served and call.replayed == call.steps < 39 and call.new_tokens == 40
    replies = []
    for mode in (True, False):
        generator = torch.Generator().manual_seed(1)
        replies.append(torch.cat(list(decode(prefill(model, ids, lookahead=mode), generator=generator, **options))))
    assert torch.equal(*replies)


def test_the_option_is_honoured_or_refused():
    model = zoo.tiny_model("llama")
    for call in (
        lambda **own: prefill(model, tokens(1, 3), **own),
        lambda **own: Batcher(model, **own),
        cachekit.patch,
    ):
        with pytest.raises(CacheError, match="lookahead must be True, False or None"):
            call(lookahead=4)
    hook_the_head(model)
    with pytest.raises(CacheError, match=r"cannot be honoured.*hook"):
        Batcher(model, lookahead=True)
    with served(lookahead=True), pytest.warns(match="lookahead=True cannot serve"):
        longrope().generate(tokens(1, 3), max_new_tokens=2)
