"""Hidden states from patched `generate`, states and requests, and steps that feed embeddings."""

import copy

import pytest
import torch

import cachekit
from cachekit import CacheError
from tests import media_zoo
from tests.graphs.conftest import device  # noqa: F401
from tests.helpers import LOGITS, close, left_padded, tiny, tokens
from tests.shallow import shallow

pytestmark = pytest.mark.filterwarnings("error:cachekit")
FIELDS = [f"{side}{name}" for side in ("", "encoder_", "decoder_") for name in ("hidden_states", "attentions")]


def assert_same(found, expected):
    if isinstance(expected, tuple):
        assert isinstance(found, tuple) and len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif expected is None:
        assert found is None
    else:
        assert found.dtype == expected.dtype and found.is_contiguous() >= expected.is_contiguous()
        close(found, expected)


def as_stock(model, **arguments):
    torch.manual_seed(0)
    expected = model.generate(**arguments, max_new_tokens=5, **LOGITS)
    torch.manual_seed(0)
    with cachekit.patch() as patch:
        found = model.generate(**arguments, max_new_tokens=5, **LOGITS)
    for name in ("logits", "cross_attentions", *FIELDS):
        assert_same(found.get(name), expected.get(name))
    return patch.calls[-1]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("llama", {"num_beams": 2}),
        ("llama", {"do_sample": True, "num_return_sequences": 2}),
        ("llama", {"output_hidden_states": [1, -1]}),
        ("gemma2", {"attention_mask": left_padded(9, 2, 3)}),
        ("falcon_h1", {}),
    ],
)
def test_generate_gives_stocks_hidden_states_from_replays(name, options):
    inputs = {"input_ids": tokens(2, 9), "attention_mask": left_padded(9, 0, 3), "output_hidden_states": True}
    assert as_stock(copy.deepcopy(shallow(name)), **inputs | options).replayed == 4


def test_generate_gives_hidden_states_beside_hooks_on_either_side_of_transformers_own():
    model = copy.deepcopy(shallow("llama"))
    for replayed in (4, 0):  # the first call puts transformers' hooks after the first of ours
        model.model.layers[0].register_forward_hook(lambda module, args, output: output + 1)
        assert as_stock(model, input_ids=tokens(1, 9), output_hidden_states=True).replayed == replayed


@pytest.mark.parametrize("flag", ["output_hidden_states", "output_attentions"])
def test_generate_gives_them_with_an_encoder(flag):
    model = media_zoo.tiny_model("t5")
    model.set_attn_implementation("eager")
    call = as_stock(model, input_ids=tokens(2, 9), **{flag: True})
    assert call.served and call.replayed == 4 * (flag == "output_hidden_states")


def test_generate_gives_stocks_attentions_across_a_window():
    model = copy.deepcopy(shallow("gemma2"))
    model.set_attn_implementation("eager")
    assert as_stock(model, input_ids=tokens(2, 6), attention_mask=left_padded(6, 0, 2), output_attentions=True).served


@pytest.mark.parametrize("options", [{"prefill_chunk_size": 4}, {"prompt_lookup_num_tokens": 2}])
def test_a_prompt_that_is_split_goes_to_stock(options):
    call = as_stock(copy.deepcopy(shallow("llama")), input_ids=tokens(1, 9), output_hidden_states=True, **options)
    assert "does not serve output_hidden_states with" in call.reason


def expected_states(model, ids, layers):
    """`[tokens, layers, width]`"""
    states = model(torch.as_tensor(ids)[None], use_cache=False, output_hidden_states=True).hidden_states
    return torch.stack([states[layer][0] for layer in layers], 1)


def assert_hidden(model, state, layers):
    for found, ids, real in zip(state.hidden_states, state.tokens, state.attention_mask.bool(), strict=True):
        close(found, expected_states(model, ids[real], layers)[-1])


@pytest.mark.parametrize("name", ["llama", "gemma2", "falcon_h1"])
def test_a_state_has_them_after_every_operation(name):
    model, layers = copy.deepcopy(shallow(name)), [-1, 0, 1]
    state = cachekit.prefill(model, tokens(2, 6).repeat(1, 4), left_padded(24, 0, 3), hidden_layers=layers)
    for operation in (
        lambda: None,
        lambda: state.step([4, 5]),
        lambda: list(cachekit.decode(state, max_new_tokens=9)),
        lambda: state.extend(tokens(2, 5), left_padded(5, 2, 0)),
        lambda: state.select([1, 1, 0]),
        lambda: state.rewind(24),
        lambda: state.rewind(10),
    ):
        operation()
        assert_hidden(model, state, layers)
    assert state.inner.engine.tally.replayed >= 9
    assert_hidden(model, state.fork(2), layers)


def test_a_guess_that_was_right_has_its_own():
    model, ids = copy.deepcopy(shallow("llama")), tokens(1, 4).repeat(1, 8)
    state = cachekit.prefill(model, ids[:, :20], hidden_layers=[1], lookahead=True)
    for token in ids.T[20:]:
        state.step(token)
        assert_hidden(model, state, [1])
    assert state.inner.engine.tally.steps < 12


def test_a_prompt_that_the_store_has_whole_is_given_them():
    model, store, ids = copy.deepcopy(shallow("llama")), cachekit.PrefixCache(10**8), tokens(1, 20)
    for layers in ([0], [1, 2]):
        assert_hidden(model, store.prefill(model, ids, hidden_layers=layers), layers)
    assert store.tokens_reused == 19


@pytest.mark.parametrize(("name", "options"), [("llama", {"prompt_lookup_num_tokens": 3}), ("falcon_h1", {})])
@pytest.mark.parametrize("on_a_device", [False, True])
def test_requests_have_the_states_that_predicted_each_token(name, options, on_a_device, request):
    if on_a_device:
        request.getfixturevalue("device")
    model, prompt = copy.deepcopy(shallow(name)), tokens(1, 5)[0].tolist() * 3
    batcher = cachekit.Batcher(model, eos_token_id=None, max_new_tokens=6, **options)
    asks = [(prompt, None), (prompt, [1]), (prompt, [-1, 0]), (prompt[:7], [1]), (prompt, [9])]
    *requests, wrong = [batcher.add(ids, hidden_layers=layers) for ids, layers in asks]
    assert requests[2].hidden_states.shape == (0, 2, model.config.hidden_size)
    batcher.run()
    assert requests[0].hidden_states is None and "has 3 hidden states" in str(wrong.error)
    for own, (ids, layers) in list(zip(requests, asks, strict=False))[1:]:
        close(own.hidden_states, expected_states(model, ids + own.tokens[:-1], layers)[-6:])


@pytest.mark.parametrize("layers", [[], 3, [0.5], "last", [True], [40]])
def test_bad_layers_are_refused(layers):
    with pytest.raises(CacheError, match="hidden_layers"):
        cachekit.prefill(copy.deepcopy(shallow("llama")), tokens(1, 3), hidden_layers=layers)


def test_a_state_without_them_says_how_to_get_them():
    with pytest.raises(CacheError, match="Pass hidden_layers"):
        _ = cachekit.prefill(tiny("llama"), tokens(1, 3)).hidden_states


@pytest.mark.parametrize("name", ["llama", "falcon_h1"])
def test_a_state_is_stepped_with_embeddings_between_tokens(name, tmp_path):
    model = copy.deepcopy(shallow(name))
    embed = model.get_input_embeddings()
    fed = embed(ids := tokens(2, 9)) * getattr(model.model, "embedding_multiplier", 1)
    state = cachekit.prefill(model, ids, left_padded(9, 0, 3), hidden_layers=[-1])

    def check(state):
        for found, row, real in zip(state.logits, fed, state.attention_mask.bool(), strict=True):
            close(found, model(inputs_embeds=row[None, : state.length][:, real]).logits[0, -1])

    for step in range(8):
        if step % 3 == 2:
            state.step(token := tokens(1, 2, step)[0])
            vector = embed(token) * getattr(model.model, "embedding_multiplier", 1)
        else:
            state.step(inputs_embeds=(vector := state.hidden_states[:, 0]))
        fed = torch.cat([fed, vector[:, None]], 1)
        check(state)
    assert state.inner.engine.tally.replayed == 8
    state.save(tmp_path / "state")
    state = cachekit.load(tmp_path / "state", model)
    for length in (16, 13, 10, 9):
        state.rewind(length)
        check(state)


@pytest.mark.parametrize("given", [{}, {"inputs_embeds": torch.zeros(2, 64)}, {"inputs_embeds": torch.zeros(1, 1, 64)}])
def test_a_step_refuses_other_embeddings(given):
    with pytest.raises(CacheError, match="inputs_embeds"):
        cachekit.prefill(tiny("llama"), tokens(1, 3)).step(**given)
