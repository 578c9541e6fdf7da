"""Models, inputs and the oracle: the same model run with no cache, one unpadded row at a time.

For a packed cache it is the model given the same rounded past. `set_up` and `options_for` turn that on.
"""

from contextlib import contextmanager
from functools import cache
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map_only
from transformers import CompileConfig

import cachekit
from tests import rounding, zoo
from tests.shallow import shallow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CORE = (
    "llama gpt2 mistral gemma2 gpt_oss deepseek_v3 llama4_text afmoe mamba mamba2 bamba qwen3_5_text lfm2 falcon_h1"
).split()
PACKED = {"nbits": 8, "q_group_size": 8, "residual_length": 2, "sink_length": 2}
MEMORY = {
    "growing": {},
    "static": {"cache_implementation": "static", "max_cache_len": 400},
    "packed": {"cache_implementation": "quantized", "cache_config": PACKED},
    "packed-reserved": {"cache_implementation": "quantized", "cache_config": PACKED, "max_cache_len": 400},
}
# One model for each kind of layer. A window of 56 is wide enough to be packed.
LAYERS = {
    "full": ("llama", 8),
    "sliding": ("mistral", 8),
    "wide-sliding": ("gpt_oss", 56),
    "chunked": ("llama4_text", 56),
    "latent": ("deepseek_v3", 8),
    "shared": ("gemma4_text", 8),
    "mamba": ("mamba", 8),
    "recurrent": ("qwen3_5_text", 8),
    "conv": ("lfm2", 8),
    "hybrid": ("falcon_h1", 8),
    "hybrid-sliding": ("inkling_text", 56),
    "indexed": ("deepseek_v32", 8),
    "compressed": ("deepseek_v4", 8),
    "stock": ("dory", 8),
}
KINDS = [
    *((layer, "growing") for layer in LAYERS),
    *((layer, "static") for layer in ("full", "sliding", "chunked", "recurrent", "hybrid", "indexed")),
    *(
        (layer, "packed")
        for layer in ("full", "wide-sliding", "chunked", "latent", "indexed", "hybrid", "hybrid-sliding")
    ),
    *((layer, "packed-reserved") for layer in ("full", "wide-sliding")),
]
_FOUR_LAYERS = ("full", "chunked", "conv", "shared")  # groups that take turns, and shared keys, need more than two
GROWING = ("stock",)  # transformers' own layers hold these
every_kind = pytest.mark.parametrize("kind", [pytest.param(kind, id="-".join(kind)) for kind in KINDS])
# For costly tests. Reserving memory is the same code for all kinds of layer, so two of them stand for the others.
MAIN_KINDS = [
    (layer, memory) for layer, memory in KINDS if "max_cache_len" not in MEMORY[memory] or layer in ("full", "hybrid")
]
main_kinds = pytest.mark.parametrize("kind", MAIN_KINDS, ids="-".join)


@cache
def tiny(name, window=8, seed=0):
    """Shared between tests, so never change it."""
    return zoo.tiny_model(name, window=window, seed=seed)


def set_up(kind):
    """The model, the cache options, and how far logits may lie from the oracle's."""
    layer, memory = kind
    name, window = LAYERS[layer]
    if layer == "stock":
        return _with_stock_layers(), MEMORY[memory], 1e-3
    return (tiny if layer in _FOUR_LAYERS else shallow)(name, window), options_for(memory), 1e-3


def options_for(memory):
    """`MEMORY[memory]`. If that is packed, the oracle allows for its rounding until the test ends."""
    if "packed" in memory:
        rounding.follow()
    return MEMORY[memory]


@cache
def _with_stock_layers():
    # With more loops this mode differs from a forward with no cache, by design.
    return zoo.tiny_model("dory", recurrent_kv_cache_mode="last_loop", n_recurrent_loops=1)


def tokens(rows, length, seed=0):
    return torch.randint(3, 120, (rows, length), generator=torch.Generator().manual_seed(seed))


def left_padded(length, *pads):
    return (torch.arange(length) >= torch.tensor(pads)[:, None]).long()


def on_device(model, inputs):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(model.device), inputs)


def oracle(model, ids, mask=None, near=None):
    """The logits after each row. See `logits_along` for `near`."""
    mask = torch.ones_like(ids) if mask is None else mask
    rows = [row[real.bool()] for row, real in zip(ids, mask, strict=True)]
    near = [None] * len(rows) if near is None else near[:, None]
    return torch.cat([logits_along(model, row, len(row) - 1, own) for row, own in zip(rows, near, strict=True)])


def logits_along(model, row, first=0, near=None):
    """The logits after each of `row[first:]`.

    Packed caches may have computed a token more than once, with other roundings. The last counts, or that `near` these.
    """
    row = row if model.device.type == "meta" else row.to(model.device)  # offloaded
    exact = model(row[None], use_cache=False).logits[0, first:].float()
    return rounding.chosen(exact, rounding.possible_logits(model, row, first), near)


def close(found, expected, tolerance=1e-3):
    torch.testing.assert_close(found.float(), expected.float(), atol=tolerance, rtol=0)


def assert_twins_agree(run, packed, exact, **options):
    """For a `run` that the oracle cannot repeat. See `rounding.twins`."""
    found, expected, was_rounded = rounding.twins(run, packed, exact, **options)
    close(found, expected)
    assert was_rounded


def assert_as_near_as(found, plain, exact):
    """In half precision, `found` may be twice as far from float32's result as that of a `plain` forward is."""
    assert (found.float() - exact).norm() <= 2 * (plain.float() - exact).norm()


def assert_right(model, state, tolerance=1e-3):
    close(state.logits, oracle(model, state.tokens, state.attention_mask, state.logits), tolerance)


LOGITS = {"return_dict_in_generate": True, "output_logits": True}
LEFT_TO_STOCK = {"output_hidden_states": True, "prefill_chunk_size": 999}
FIVE = {"max_new_tokens": 5, **LOGITS}


def as_stock(call, tolerance=1e-3, **settings):
    """Run `call` without the patch and with it, compare, and return the report of the last patched `generate`."""
    torch.manual_seed(0)
    expected = call()
    torch.manual_seed(0)
    with cachekit.patch(**settings) as patch:
        found = call()
    assert found.sequences.tolist() == expected.sequences.tolist()
    close(torch.stack(found.logits), torch.stack(expected.logits), tolerance)
    return patch.calls[-1]


def steer(module, args, output):
    """A hook that edits by row and by position in the forward, so it shows any other way of feeding the model."""
    hidden = (output[0] if isinstance(output, tuple) else output).clone()
    if hidden.shape[1] > 2:
        hidden[:, 2] += torch.arange(3, 3 + len(hidden))[:, None] * torch.linspace(-1, 1, hidden.shape[-1])
    return (hidden, *output[1:]) if isinstance(output, tuple) else hidden


def lora(name="llama", **options):
    """With the adapters "a" and "b"."""
    import peft

    options |= {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    torch.manual_seed(0)
    model = peft.get_peft_model(zoo.tiny_model(name), peft.LoraConfig(**options), "a")
    model.add_adapter("b", peft.LoraConfig(**options))
    return model.eval()


def greedy(model, ids, count):
    """Tokens by the oracle, for models on which stock's own cache is not to be trusted."""
    for _ in range(count):
        ids = torch.cat([ids, oracle(model, ids).argmax(-1, keepdim=True)], 1)
    return ids


@contextmanager
def watching(module, before=None, after=None):
    """Like a forward hook, but one that cachekit cannot see: a real hook would change how it feeds the model."""
    call = module._call_impl

    def watched(*args, **kwargs):
        if before:
            before(args, kwargs)
        output = call(*args, **kwargs)
        if after:
            after(output)
        return output

    with mock.patch.object(module, "_call_impl", watched):
        yield


@contextmanager
def forwards(model):
    """Collects (rows, tokens) of each forward."""
    seen = []

    def note(args, kwargs):
        given = args[0] if args else kwargs.get("decoder_input_ids", kwargs.get("input_ids"))
        seen.append(tuple((kwargs["inputs_embeds"] if given is None else given).shape[:2]))

    with watching(model, note):
        yield seen


@contextmanager
def served(**settings):
    """The patch, with a check that cachekit served each call in the block, and that there was one."""
    with cachekit.patch(strict=True, **settings) as patch:
        yield patch
    assert patch.calls and all(call.served for call in patch.calls)


def fed(seen):
    return sum(rows * count for rows, count in seen)


@contextmanager
def failing(model, after=0, error=KeyboardInterrupt):
    """Raise in the middle layer of the forward that follows `after` good ones."""
    layers = next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))
    calls = iter(range(10**6))

    def fail(*args):
        if next(calls) >= after:
            raise error

    with watching(layers[len(layers) // 2], after=fail):
        yield


class Counting:
    """A cheap compiler that keeps each graph and counts its runs."""

    def __init__(self):
        self.graphs, self.runs = [], 0
        self.config = CompileConfig(backend=self.compile)

    def compile(self, graph, inputs):
        def run(*arguments):
            self.runs += 1
            return graph(*arguments)

        self.graphs.append(graph)
        return run


def longrope(threshold=16):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    rope["original_max_position_embeddings"] = threshold
    return zoo.tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=threshold, sliding_window=None)
