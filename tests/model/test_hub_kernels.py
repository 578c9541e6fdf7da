"""On a GPU, `from_pretrained` puts kernels from the hub in a model. Here `kernels` loads stand-ins for them."""

import copy
import json

import kernels
import pytest
import torch
from kernels._internals import importer
from kernels._internals.layer import layer
from transformers import AutoModelForCausalLM

import cachekit
from cachekit.graphs.replay import replays_of
from tests.helpers import FIVE, as_stock, assert_right, left_padded, tokens
from tests.shallow import shallow

pytestmark = pytest.mark.filterwarnings("error:cachekit")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# On a GPU the activation is launched behind torch's back, as Liger's kernels are.
SOURCE = """
import torch

if torch.cuda.is_available():
    import triton
    import triton.language as tl

    @triton.jit
    def silu(x, out, count):
        at = tl.program_id(0) * 256 + tl.arange(0, 256)
        value = tl.load(x + at, at < count)
        tl.store(out + at, value * tl.sigmoid(value), at < count)

class layers:
    class Silu(torch.nn.Module):
        can_torch_compile = True

        def forward(self, x):
            if x.is_cpu:
                return x * x.sigmoid()
            silu[(triton.cdiv(x.numel(), 256),)](x.contiguous(), out := x.new_empty(x.shape), x.numel())
            return out

    class LigerRMSNorm(torch.nn.Module):
        can_torch_compile = True

        def forward(self, x):
            return torch.rms_norm(x, x.shape[-1:], self.weight, self.variance_epsilon)

    class apply_rotary_transformers(torch.nn.Module):
        can_torch_compile = True

        def forward(self, q, k, cos, sin, unsqueeze_dim=1):
            halves = [own.chunk(2, -1) for own in (q, k)]
            return [torch.cat([a, b], -1) * cos[:, None] + torch.cat([-b, a], -1) * sin[:, None] for a, b in halves]
"""


@pytest.fixture
def load(monkeypatch, tmp_path):
    def get_kernel(repo_id, **options):
        (folder := tmp_path / repo_id).mkdir(parents=True, exist_ok=True)
        (folder / "__init__.py").write_text(SOURCE)
        about = {"id": f"_{abs(hash(folder))}", "name": folder.name, "version": 1, "license": "MIT"}
        (folder / "metadata.json").write_text(json.dumps(about | {"python-depends": [], "backend": {"type": "cpu"}}))
        return importer._import_from_path(folder, {}, kernels.RepoInfo(repo_id, None))

    def load(repo_id=None):
        """With transformers' own choices on a GPU. A CPU has none, so there the activation's is given."""
        shallow("llama").save_pretrained(tmp_path)
        model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=DEVICE)
        if repo_id or DEVICE == "cpu":
            repo = kernels.LayerRepository(repo_id or "kernels-community/activation", layer_name="Silu", version=1)
            with kernels.use_kernel_mapping({"SiLU": {DEVICE: repo}}):
                kernels.kernelize(model, mode=kernels.Mode.INFERENCE)
        assert "model.layers.0.mlp.act_fn" in kernels.get_kernelized_layers(model).layers
        return model

    monkeypatch.setattr(layer, "get_kernel", get_kernel)
    monkeypatch.setattr(layer, "_CACHED_LAYER", {})
    monkeypatch.setattr(importer, "_loaded_kernels", {})
    return load


def test_transformers_own_choices_are_not_foreign(load):
    model, store = load(), cachekit.PrefixCache(10**8)
    for _ in range(2):
        state = store.prefill(model, tokens(2, 40), left_padded(40, 0, 7))
        list(cachekit.decode(state, max_new_tokens=9, eos_token_id=None))
        assert_right(model, state)
    assert store.hits == 1
    call = as_stock(lambda: model.generate(tokens(2, 9).to(DEVICE), **FIVE))
    # A CPU's recording would miss what such a kernel does outside torch.
    assert call.served and call.replayed == (0 if DEVICE == "cpu" else call.steps)


def test_hooks_beside_them_are_called(load):
    model, seen = load(), []
    with model.model.layers[0].register_forward_hook(lambda module, args, output: seen.append(output)):
        call = as_stock(lambda: model.generate(tokens(2, 9).to(DEVICE), **FIVE))
    assert len(seen) == 10 and call.replayed == (0 if DEVICE == "cpu" else call.steps)


def test_any_other_kernel_is_foreign(load):
    with pytest.warns(UserWarning, match="replaced forward"):
        cachekit.PrefixCache(10**8).prefill(load("someone/activation"), tokens(1, 9))


def test_a_check_that_passed_without_a_kernel_says_nothing_of_it(load):
    def notes():
        cachekit.prefill(model := copy.deepcopy(shallow("llama")).to(DEVICE), tokens(1, 9)).step([4])
        return {own.verdict.file for own in replays_of(model).values()}

    assert (before := notes()) == notes() != set()
    load()
    assert notes().isdisjoint(before)
