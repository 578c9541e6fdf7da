"""Options and surroundings in which a state must do as `generate` does."""

import ast
import warnings
from pathlib import Path

import pytest
import torch
import transformers

import cachekit
from cachekit import CacheError, decode, prefill
from cachekit.plan.table import new_options
from cachekit.versions import SUPPORTED
from tests import media_zoo, zoo
from tests.helpers import FIVE, MEMORY, as_stock, assert_right, close, left_padded, served, tiny, tokens

IDS = tokens(1, 10)
ROOT = Path(cachekit.__file__).parents[1]


@pytest.mark.parametrize("name", ["top_k", "repetition_penalty", "eos_token_id", "do_sample"])
def test_none_switches_an_option_off_wherever_it_is_given(name):
    model = zoo.tiny_model("llama")
    model.generation_config.update(
        do_sample=True, temperature=3.0, repetition_penalty=9.0, eos_token_id=list(range(40))
    )
    model.generation_config.min_new_tokens = 0 if name == "eos_token_id" else 30

    def seeded(call, **options):
        torch.manual_seed(0)
        return [int(token) for token in call(max_new_tokens=30, **options)]

    off = {name: None}
    expected = seeded(lambda **options: model.generate(IDS, **options)[0, 10:], **off)
    assert expected != seeded(lambda **options: model.generate(IDS, **options)[0, 10:])
    for early, late in ((off, {}), ({}, off)):
        state = prefill(model, IDS, **early)
        assert seeded(lambda **options: state.generate(**options)[0, 10:], **late) == expected  # noqa: B023
        assert seeded(lambda **options: decode(state, **options), **late) == expected  # noqa: B023


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": torch.tensor([0.5, 0.7])},
        {"top_k": torch.tensor([5, 7])},
        {"stop_strings": [["a"], ["b"]]},
        {"max_time": "1"},
        {"eos_token_id": "</s>"},
        {"exponential_decay_length_penalty": [5]},
        {"watermarking_config": {"bias": 2}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_value_of_the_wrong_form_is_refused_by_name(options):
    state = prefill(tiny("llama"), IDS)
    for call in (
        lambda **more: prefill(tiny("llama"), IDS, **more),
        lambda **more: decode(state, **more),
        state.generate,
    ):
        with pytest.raises(CacheError, match=f"{next(iter(options))} must be"):
            call(do_sample=True, **options)


@pytest.mark.slow
def test_token_healing_gives_stocks_result():
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
    model = zoo.tiny_model("llama", vocab_size=len(tokenizer), num_hidden_layers=1)
    ids, options = tokenizer("The link is http:", return_tensors="pt").input_ids, {"tokenizer": tokenizer, **FIVE}
    expected = model.generate(ids, token_healing=True, **options)
    assert not torch.equal(expected.sequences[:, : ids.shape[1]], ids)
    assert "token_healing" in as_stock(lambda: model.generate(ids, token_healing=True, **options)).reason
    found = prefill(model, ids).generate(token_healing=True, **options)
    assert torch.equal(found.sequences, expected.sequences)
    close(torch.stack(found.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_a_decoder_prompt_without_the_start_token_gets_it(name):
    model, inputs = media_zoo.tiny_model(name), {"input_ids": IDS, "decoder_input_ids": tokens(1, 3, seed=1)}
    expected, found = model.generate(**inputs, **FIVE), prefill(model, **inputs).generate(**FIVE)
    assert torch.equal(found.sequences, expected.sequences)
    close(torch.stack(found.logits), torch.stack(expected.logits))


def test_the_pad_token_without_a_mask_is_read_as_a_token_after_a_warning():
    model, ids = tiny("llama"), torch.cat([torch.zeros(1, 2).long(), IDS], 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_right(model, state := prefill(model, ids))
        prefill(model, ids, left_padded(12, 2))
        prefill(model, ids, eos_token_id=0)  # then generate infers no mask either
    assert state.attention_mask.all() and ["pad token" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize(
    ("name", "memory"), [("gemma2", "growing"), ("falcon_h1", "packed"), ("deepseek_v4", "static")]
)
def test_another_default_device(name, memory, tmp_path):
    model, ids, mask, store = tiny(name), tokens(2, 30), left_padded(30, 0, 4), cachekit.PrefixCache(10**8)

    def run():
        state = store.prefill(model, ids, mask, **MEMORY[memory]).fork(2)
        list(decode(state, max_new_tokens=3, eos_token_id=[5]))
        state.select([3, 0])
        state.extend(ids[:, :5], mask[:, :5])
        state.rewind(31)
        state.step([4, 5])
        state.save(tmp_path / "state")
        with served():
            return cachekit.load(tmp_path / "state", model).generate(**FIVE).logits[-1]

    expected = run()
    store.clear()
    with torch.device("meta"):
        found = run()
    close(found, expected)


def test_every_new_tensor_names_its_device():
    """Or it would follow `torch.set_default_device`, and mix with tensors that do not."""
    makers = {"arange", "as_tensor", "empty", "empty_strided", "full", "ones", "rand", "randn", "tensor", "zeros"}
    loose = [
        f"{path.name}:{node.lineno}"
        for path in (ROOT / "cachekit").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in {f"torch.{name}" for name in makers}
        if not {keyword.arg for keyword in node.keywords} & {"device", None} and "cli" not in path.parts
    ]
    assert loose == []


def test_a_release_of_transformers_that_was_not_checked_gets_one_warning(monkeypatch):
    monkeypatch.setattr("cachekit.versions.transformers.__version__", "5.99.0")
    with warnings.catch_warnings(record=True) as caught, cachekit.patch():
        warnings.simplefilter("always")
        monkeypatch.setattr("cachekit.versions.transformers.__version__", "5.98.0.dev0")
        prefill(tiny("llama"), IDS).generate(max_new_tokens=1)
        cachekit.prepare_cache(tiny("llama"))
    assert sum("transformers 5.98.0" in str(warning.message) for warning in caught) == 1
    assert f'"transformers{SUPPORTED}"' in (ROOT / "pyproject.toml").read_text()


def test_an_option_that_cachekit_does_not_know_goes_to_stock_or_is_refused(monkeypatch):
    assert not new_options()
    model, build = zoo.tiny_model("llama"), transformers.GenerationConfig.__init__

    def with_a_new_option(self, **options):
        self.lookahead = options.pop("lookahead", None)
        build(self, **options)

    monkeypatch.setattr(transformers.GenerationConfig, "__init__", with_a_new_option)
    assert as_stock(lambda: model.generate(IDS, **FIVE)).served
    assert "option lookahead" in as_stock(lambda: model.generate(IDS, lookahead=3, **FIVE)).reason
    model.generation_config.lookahead = 3
    assert "option lookahead" in as_stock(lambda: model.generate(IDS, **FIVE)).reason
    with pytest.raises(CacheError, match="option lookahead"):
        decode(prefill(model, IDS))
