"""GPTQ and AWQ checkpoints. gptqmodel changes transformers when imported, so this file runs only when it is named."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

import cachekit
from tests import zoo
from tests.helpers import Counting, left_padded, oracle, tokens

GROUP = 32


def random_codes(method, outputs, inputs):
    """One linear layer as such a checkpoint stores it, with eight 4-bit codes to a word."""
    shape = (inputs // 8, outputs) if method == "gptq" else (inputs, outputs // 8)
    held = {
        "qweight": torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32),
        "qzeros": torch.full((inputs // GROUP, outputs // 8), 0x77777777, dtype=torch.int32),
        "scales": torch.full((inputs // GROUP, outputs), 0.02, dtype=torch.float16),
    }
    return {**held, "g_idx": torch.arange(inputs, dtype=torch.int32) // GROUP} if method == "gptq" else held


@pytest.fixture(scope="module", params=["gptq", "awq"])
def model(request, tmp_path_factory):
    folder, weights = tmp_path_factory.mktemp("model"), {}
    exact = zoo.tiny_model("llama", hidden_size=128, intermediate_size=256, head_dim=32).half()
    torch.manual_seed(0)
    for name, weight in exact.state_dict().items():
        if name.endswith("proj.weight"):
            weights |= {name.replace("weight", key): t for key, t in random_codes(request.param, *weight.shape).items()}
        else:
            weights[name] = weight
    exact.config.quantization_config = {"quant_method": request.param, "bits": 4, "group_size": GROUP}
    exact.config.save_pretrained(folder)
    save_file(weights, folder / "model.safetensors")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")


@pytest.mark.parametrize("compiled", [False, True])
def test_steps_match_the_oracle_within_half_precision(model, compiled):
    ids, mask, compiler = tokens(4, 30), left_padded(30, 0, 4, 0, 9), Counting()
    assert type(model.model.layers[0].mlp.up_proj).__module__.startswith("gptqmodel")
    state = cachekit.prefill(model, ids[:, :20], mask[:, :20], compile_config=compiler.config if compiled else None)
    for token in ids[:, 20:].T:
        state.step(token)
    expected = oracle(model, ids, mask)
    assert (state.logits - expected).norm() < 0.1 * expected.norm() and (compiler.runs >= 10) == compiled
