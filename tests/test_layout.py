"""The package's own structure."""

import ast
from pathlib import Path

import pytest
import torch

import cachekit
from cachekit import backends
from cachekit.backends.native import Fp8
from cachekit.hf.layers import base
from cachekit.hf.layers.attention import AttentionLayer
from cachekit.model import kinds
from tests import zoo
from tests.helpers import PACKED, Counting, assert_right, left_padded, tokens
from tests.rounding import eager_steps, follow

PACKAGE = Path(cachekit.__file__).parent
# Each may import only those before it.
ORDER = """errors formatting versions backends model plan kernels memory attention prompts hf graphs engine store
batching patching api lm_eval launcher cli""".split()
TREES = {
    path.relative_to(PACKAGE): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
    if path.parent != PACKAGE or not path.name.startswith("__")
}


def folder(path):
    return path.parts[0].removesuffix(".py")


def test_imports_point_one_way():
    for path, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom | ast.Import):
                assert not getattr(node, "level", 0)
                names = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names]
                for _, other, *rest in (name for name in names if name[0] == "cachekit"):
                    assert ORDER.index(other) <= ORDER.index(folder(path)), f"{path} imports {other}"
                    assert other == folder(path) or not (rest and rest[-1].startswith("_")), f"{path} imports {rest}"


def test_no_folder_uses_anothers_private_members():
    homes, uses = {}, []
    for path, tree in TREES.items():
        for node in ast.walk(tree):
            name = getattr(node, "attr", None) or (node.name if isinstance(node, ast.FunctionDef) else "")
            if name.startswith("_") and not name.startswith("__"):
                if isinstance(node, ast.FunctionDef) or getattr(node.value, "id", None) == "self":
                    homes.setdefault(name, set()).add(folder(path))
                else:
                    uses.append((name, path))
    # cachekit also defines some that transformers and torch call by their names.
    theirs = ("_model", "_modules", "_reorder_cache", "_call_impl")
    ours = [(name, path) for name, path in uses if name in homes and name not in theirs]
    assert not [(name, str(path)) for name, path in ours if folder(path) not in homes[name]]
    assert len(ours) < 80


def all_that_a_state_does(model, path, **options):
    compiler = Counting()
    state = cachekit.prefill(model, tokens(2, 40), left_padded(40, 0, 7), compile_config=compiler.config, **options)
    for token in tokens(3, 2):
        state.step(token)
    state.fork(2).save(path)
    state = cachekit.load(path, model)
    state.rewind(38)
    state.step([4, 5, 6, 7])
    assert_right(model, state)
    assert compiler.runs == 3
    return state


@pytest.mark.slow
def test_a_kind_of_layer_is_one_class_and_one_row(monkeypatch, tmp_path):
    monkeypatch.setitem(base.LAYERS, "halved", None)  # so that the class is forgotten afterwards

    class HalvedLayer(AttentionLayer):
        kinds = ("halved",)

        def update(self, keys, values, *args, **kwargs):
            keys, values = super().update(keys, values / 2)
            return keys, values * 2

    monkeypatch.setitem(kinds._KINDS, "full_attention", ("halved", None, "halved"))
    model = zoo.tiny_model("llama")
    state = all_that_a_state_does(model, tmp_path / "state")
    assert {type(layer) for layer in state.cache.layers} == {HalvedLayer}
    assert {layer.kind for layer in cachekit.plan_cache(model).layers} == {"halved"}


@pytest.mark.slow
@pytest.mark.filterwarnings("error:cachekit")
def test_a_floating_point_backend_is_one_class_and_one_row(monkeypatch, tmp_path):
    class Wide(Fp8):
        floating = torch.float8_e5m2

    monkeypatch.setitem(backends.BACKENDS, "wide", Wide)
    follow()
    model, options = zoo.tiny_model("llama"), {"cache_config": {**PACKED, "backend": "wide"}}
    state = all_that_a_state_does(model, tmp_path / "state", cache_implementation="quantized", **options)
    (kernel, reference), token = (state.fork() for _ in range(2)), [4, 5, 6, 7]
    kernel.step(token)
    monkeypatch.setattr("cachekit.hf.routing.attend_on_cpu", lambda *args: None)
    with eager_steps():
        reference.step(token)
    assert 0 < (kernel.logits - reference.logits).abs().max() < 1e-3
