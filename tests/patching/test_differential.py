"""Random conversations through patched `generate` against the same through stock's, on logits."""

from contextlib import ExitStack
from functools import cache
from unittest import mock

import pytest
import torch
import transformers
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import cachekit
from tests import zoo
from tests.helpers import LOGITS, close, left_padded, lora, steer, tokens

pytestmark = pytest.mark.slow
MODELS = ("llama", "gemma2", "falcon_h1", "gpt2", "lora")
STRATEGIES = (
    {},
    {"do_sample": True, "top_k": None, "temperature": 1.5},
    {"do_sample": True, "num_return_sequences": 2, "top_p": 0.9},
    {"num_beams": 2},
    {"prompt_lookup_num_tokens": 3},
)
OPTIONS = (
    {},
    {"repetition_penalty": 1.3},
    {"eos_token_id": list(range(3, 12))},
    {"cache_implementation": "static"},
    {"prefill_chunk_size": 7},
    {"output_hidden_states": True},
)
HOOKS = ("hook", "stateful hook", "editing hook", "collecting hook")
CODE = (None, None, *HOOKS, "forward", "override", "adapter", "adapter for each row", "edit")

calls = st.fixed_dictionaries(
    {
        "length": st.sampled_from([5, 12, 30, 140]),
        "seed": st.integers(0, 1),  # prompts with one seed begin alike
        "rows": st.sampled_from([[0], [0], [0, 0, 0, 0], [0, 1]]),
        "pad": st.sampled_from([0, 0, 3]),
        "strategy": st.sampled_from(STRATEGIES),
        "options": st.sampled_from(OPTIONS),
        "code": st.sampled_from(CODE),
        "warm": st.booleans(),
    }
)


@cache
def model_of(name, vocab):
    return lora() if name == "lora" else zoo.tiny_model(name, vocab_size=vocab, num_hidden_layers=4)


def hook_for(code, log):
    def hook(module, args, output):
        hidden = output[0] if isinstance(output, tuple) else output
        log.append(hidden)
        if code != "collecting hook":
            shift = torch.linspace(-1, 1, hidden.shape[-1])
            hidden.add_(shift * len(log) if code == "stateful hook" else shift)

    return steer if code == "hook" else hook


def change(stack, model, code, arguments, log):
    """Puts `code` in the model until `stack` closes. Returns whether cachekit must serve a call beside it."""
    base = model.get_base_model() if hasattr(model, "peft_config") else model
    layer = next(module for module in base.modules() if isinstance(module, torch.nn.ModuleList))[1]
    forward, prepare = layer.forward, base.prepare_inputs_for_generation

    def doubled(*args, **kwargs):
        inputs = prepare(*args, **kwargs)
        return {**inputs, "position_ids": inputs["position_ids"] * 2}

    if code in HOOKS:
        stack.enter_context(layer.register_forward_hook(hook_for(code, log)))
    elif code == "forward":
        stack.enter_context(mock.patch.object(layer, "forward", lambda *a, **k: steer(layer, a, forward(*a, **k))))
    elif code == "override":
        stack.enter_context(mock.patch.object(base, "prepare_inputs_for_generation", doubled))
    elif code == "edit":
        weight = base.get_input_embeddings().weight.data[arguments["input_ids"][0, -2]]
        weight.neg_()
        stack.callback(weight.neg_)
    elif code == "adapter" and base is not model:
        model.set_adapter("b")
        stack.callback(model.set_adapter, "a")
    elif code == "adapter for each row" and base is not model and "num_return_sequences" not in arguments:
        arguments["adapter_names"] = ["b", "a", "__base__", "b"][: len(arguments["input_ids"])]
    return code not in ("forward", "override")


def compare(model, store, call):
    ids = tokens(2, 140, call["seed"])[call["rows"], : call["length"]] % model.config.vocab_size
    mask = left_padded(call["length"], *[0] * (len(ids) - 1), call["pad"])
    strategy = {} if len(ids) > 1 and "prompt_lookup_num_tokens" in call["strategy"] else call["strategy"]
    arguments = {"input_ids": ids, "attention_mask": mask, "max_new_tokens": 4, **strategy, **call["options"], **LOGITS}
    # Stock takes a warm cache only with one row for each prompt, and speculates only from an empty one.
    warm = call["warm"] and not strategy.keys() - {"do_sample", "top_k", "temperature"}
    warm &= not arguments.keys() & {"cache_implementation", "prefill_chunk_size"} and call["code"] != "override"
    if "prompt_lookup_num_tokens" in arguments:
        arguments.pop("cache_implementation", None)
    with ExitStack() as stack:
        known = change(stack, model, call["code"], arguments, log := [])
        stocks, ours = {}, {}
        if warm and "adapter_names" not in arguments and (known or "output_hidden_states" not in arguments):
            start = {"input_ids": ids[:, :4], "attention_mask": mask[:, :4]}
            stocks["cache"] = transformers.DynamicCache(config=model.config)
            model(**start, **stocks, position_ids=(mask[:, :4].cumsum(1) - 1).clamp(min=0))
            log.clear()
            ours["cache"] = cachekit.prefill(model, **start).cache
        log.clear()
        torch.manual_seed(0)
        expected, stocks_log = model.generate(**arguments, **stocks), log.copy()
        log.clear()
        torch.manual_seed(0)
        with cachekit.patch(prefix_cache=store) as patch:
            found = model.generate(**arguments, **ours)
    assert found.sequences.tolist() == expected.sequences.tolist()
    close(torch.stack(found.logits), torch.stack(expected.logits))
    (report,) = patch.calls
    assert [own.shape for own in log] == [own.shape for own in stocks_log]
    if not call["pad"]:  # what padding holds means nothing
        list(map(close, log, stocks_log))
    drafts, chunks = (name in arguments for name in ("prompt_lookup_num_tokens", "prefill_chunk_size"))
    goes_to_stock = "output_hidden_states" in arguments and (bool(ours) or drafts or chunks)
    goes_to_stock |= drafts and (call["code"] in HOOKS or "adapter_names" in arguments)
    assert report.served == ((known or bool(ours)) and not goes_to_stock), report.reason
    assert report.prompt_tokens == report.reused + report.computed == mask.sum()


def test_patched_generate_gives_stocks_logits(pytestconfig):
    examples = pytestconfig.getoption("--examples")

    @settings(max_examples=6 * examples, phases=tuple(Phase) if examples > 4 else [Phase.generate])  # shrinking is slow
    @given(st.sampled_from(MODELS), st.sampled_from([24, 128, 3000]), st.lists(calls, min_size=2, max_size=4))
    def check(name, vocab, conversation):
        store = cachekit.PrefixCache(10**8)
        for call in conversation:
            compare(model_of(name, zoo.VOCAB if name == "lora" else vocab), store, call)

    check()
