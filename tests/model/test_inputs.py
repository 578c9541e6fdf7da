"""Models that prepare their own inputs: PEFT's wrappers, users' overrides, and transformers' own."""

import peft
import pytest
import torch
import transformers

import cachekit
from cachekit import CacheError
from tests import media_zoo, zoo
from tests.helpers import (
    FIVE,
    LOGITS,
    MEMORY,
    as_stock,
    assert_right,
    close,
    left_padded,
    longrope,
    lora,
    oracle,
    served,
    tokens,
)

IDS, MASK = tokens(2, 12), left_padded(12, 0, 3)


def decoded(state, count=5):
    return torch.stack(list(cachekit.decode(state, max_new_tokens=count)), 1)


@pytest.mark.parametrize("config", [peft.PromptTuningConfig, peft.PrefixTuningConfig, peft.PromptEncoderConfig])
@pytest.mark.filterwarnings("ignore")
def test_prompt_learning(config):
    base = zoo.tiny_model("llama")
    model = peft.get_peft_model(base, config(task_type="CAUSAL_LM", num_virtual_tokens=4)).eval()
    call = as_stock(lambda: model.generate(input_ids=IDS, attention_mask=MASK, **FIVE))
    assert "its own prepare_inputs_for_generation" in call.reason
    with pytest.raises(CacheError, match="virtual tokens"):
        cachekit.prefill(model, IDS)
    # PEFT leaves transformers' method on the instance, bound before any patch.
    assert as_stock(lambda: base.generate(IDS[:1].repeat(1, 3), prompt_lookup_num_tokens=3, **FIVE)).served


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, MEMORY["static"]])
def test_an_adapter_for_each_row_even_in_a_scope(options):
    model, store = lora(), cachekit.PrefixCache(10**8)
    with store.scope("a tenant"):
        for names in (["a", "b"], ["a"], ["b"], ["__base__"]):
            arguments = {"input_ids": IDS[:1].repeat(len(names), 1), "adapter_names": names, **options, **FIVE}
            assert as_stock(lambda: model.generate(**arguments), prefix_cache=store).served  # noqa: B023


def test_a_warm_cache_does_not_answer_for_another_adapter():
    model = lora()
    cache = cachekit.prefill(model, IDS).cache
    expected = model.generate(input_ids=IDS, adapter_names=["b", "b"], **FIVE)
    with cachekit.patch():
        close(
            model.generate(input_ids=IDS, adapter_names=["b", "b"], cache=cache, **FIVE).logits[-1], expected.logits[-1]
        )


def test_activated_lora():
    model, ids = lora(alora_invocation_tokens=[110, 111]), tokens(4, 200).clamp(max=100)
    ids[:, -90:-88] = torch.tensor([110, 111])
    assert not as_stock(lambda: model.generate(input_ids=ids, **FIVE)).served
    with pytest.raises(CacheError, match="activated LoRA"):
        cachekit.prefill(model, ids)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"use_rslora": True, "modules_to_save": ["lm_head"]}])
def test_plain_lora_is_served(options):
    model, store = lora(**options), cachekit.PrefixCache(10**8)
    calls = [as_stock(lambda: model.generate(input_ids=IDS[:1], **FIVE), prefix_cache=store) for _ in range(2)]
    assert [(call.served, call.reused) for call in calls] == [(True, 0), (True, 12)]
    assert_right(model, store.prefill(model, IDS[:1]))
    assert store.hits == 2


def stretched(prepare):
    """Doubles the positions, and reads the whole history."""

    def prepare_inputs_for_generation(*args, **kwargs):
        inputs, history = prepare(*args, **kwargs), args[-1]
        inputs["position_ids"] = 2 * inputs["position_ids"] + (history[:, -1:] if history.shape[1] > 12 else 0)
        return inputs

    return prepare_inputs_for_generation


class Stretched(transformers.LlamaForCausalLM):
    prepare_inputs_for_generation = stretched(transformers.LlamaForCausalLM.prepare_inputs_for_generation)


@pytest.mark.parametrize("where", ["class", "instance"])
def test_a_users_override_is_called(where):
    model = zoo.tiny_model("llama")
    if where == "class":
        model.__class__ = Stretched
    else:
        model.prepare_inputs_for_generation = stretched(model.prepare_inputs_for_generation)
    assert not as_stock(lambda: model.generate(IDS, attention_mask=MASK, **FIVE)).served
    expected, state = model.generate(IDS, attention_mask=MASK, **FIVE), cachekit.prefill(model, IDS, MASK)
    close(torch.stack(state.generate(**FIVE).logits), torch.stack(expected.logits))
    assert torch.equal(decoded(state, 4), expected.sequences[:, 12:16])
    close(state.logits, expected.logits[-1])


def test_a_state_refuses_an_override_that_it_cannot_follow():
    model = zoo.tiny_model("llama")
    prepare = model.prepare_inputs_for_generation
    model.prepare_inputs_for_generation = lambda ids, **kwargs: {
        "input_ids": ids.repeat(1, 2),
        "cache": kwargs["cache"],
    }
    with pytest.raises(CacheError, match="its own prepare_inputs_for_generation"):
        cachekit.prefill(model, IDS)
    model.prepare_inputs_for_generation = prepare
    model._prepare_position_ids_for_generation = lambda ids, kwargs: 3 * torch.arange(12).expand(2, -1)
    assert not as_stock(lambda: model.generate(IDS, **FIVE)).served
    with pytest.raises(CacheError, match="its own _prepare_position_ids_for_generation"):
        cachekit.prefill(model, IDS)


def test_paligemma_starts_at_one_and_reads_its_prefix_both_ways(tmp_path):
    model = media_zoo.tiny_model("paligemma")
    text = {"input_ids": IDS.clamp(max=99), "token_type_ids": torch.zeros_like(IDS)}
    for inputs in (text, {"input_ids": text["input_ids"]}, media_zoo.prompt("paligemma", model, [0, [5, 6, 7]])):
        assert as_stock(lambda: model.generate(**inputs, **FIVE)).served  # noqa: B023
        expected = model.generate(**inputs, **FIVE)
        cachekit.prefill(model, **inputs).save(tmp_path / "state")
        state = cachekit.load(tmp_path / "state", model)
        close(model(expected.sequences[:, -5:-4], cache=state.fork().cache).logits[:, -1], expected.logits[1])
        decoded(state, 4)
        close(state.logits, expected.logits[-1])


@pytest.mark.parametrize("name", ["exaone4_5", "ovis2_5"])
def test_an_override_that_drops_positions_does_not_split_prefill_from_steps(name):
    model = media_zoo.tiny_model(name)
    assert as_stock(lambda: model.generate(IDS.clamp(max=99), attention_mask=MASK, **FIVE)).served


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}, MEMORY["static"]])
@pytest.mark.parametrize("rope", ["plain", "longrope"])
def test_phi3_goes_past_its_original_length(rope, options):
    model = longrope(14) if rope == "longrope" else zoo.tiny_model("phi3", original_max_position_embeddings=14)
    reference = {name: value for name, value in options.items() if name == "num_beams"}
    expected = model.generate(IDS[:1], use_cache=False, max_new_tokens=8, **LOGITS, **reference)
    if rope == "longrope" and "prompt_lookup_num_tokens" in options:
        assert "may cross" in as_stock(lambda: model.generate(IDS[:1], max_new_tokens=8, **LOGITS, **options)).reason
        return
    with served():
        found = model.generate(IDS[:1], max_new_tokens=8, **LOGITS, **options)
        close(torch.stack(found.logits), torch.stack(expected.logits))
        for ids in (found.sequences, IDS[:1]):  # its cache goes on, in either regime
            close(model.generate(ids, cache=found.cache, **FIVE).logits[0], oracle(model, ids))


@pytest.mark.parametrize(("length", "drafts"), [(12, None), (16, None), (16, 2)])
def test_phi3_keeps_the_cache_when_transformers_takes_it_past_its_original_length(length, drafts):
    rope = longrope(14).config.rope_parameters
    model = zoo.tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=14, sliding_window=6)
    model.model.layers[0].register_forward_hook(lambda *_: None)
    rows = 1 if drafts else 2
    ids, mask = tokens(rows, 4).repeat(1, length // 4), left_padded(length, 0, 5)[:rows]
    options = {"attention_mask": mask, "max_new_tokens": 8, **LOGITS}
    expected, cache = model.generate(ids, **options), cachekit.prepare_cache(model)
    with cachekit.patch() as patch:
        found = model.generate(ids, cache=cache, prompt_lookup_num_tokens=drafts, **options)
    assert "over cachekit's cache" in patch.calls[0].reason
    assert found.cache is cache and cache.get_seq_length() == length + 7
    close(torch.stack(found.logits), torch.stack(expected.logits))


@pytest.mark.slow
def test_every_override_that_transformers_ships_is_checked_or_refused():
    from cachekit.model.architectures import traits_of
    from cachekit.model.foreign import INPUT_STEPS

    unchecked = set()
    for name, class_name in [*zoo.CAUSAL_LM.items(), *media_zoo.CLASSES.items()]:
        cls, traits = getattr(transformers, class_name), traits_of(type("Config", (), {"model_type": name}))
        own = [
            getattr(cls, step, None) not in (None, getattr(transformers.GenerationMixin, step)) for step in INPUT_STEPS
        ]
        if any(own) and not (traits.input_steps_checked or traits.refusal or traits.state_refusal):
            unchecked.add(name)
    assert unchecked == {"kosmos-2.5", "musicgen", "musicgen_melody"}  # these go to stock, as foreign code does
