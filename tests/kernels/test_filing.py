"""Native code must not reach a processor that has the same name and fewer instructions."""

import llvmlite.binding as llvm
import torch
from transformers import CompileConfig

from cachekit.graphs.background import Build
from cachekit.kernels.verdicts import Verdict
from tests.shallow import shallow


def test_steps_and_verdicts_are_filed_by_the_processors_features(monkeypatch):
    def files():
        return Build(shallow("llama"), None, {}, {}, CompileConfig()).package, Verdict(torch.device("cpu"), "a").file

    before, features = files(), llvm.get_host_cpu_features()
    assert files() == before
    features["avx512bf16"] = not features.get("avx512bf16")
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: features)
    assert not set(files()) & set(before)
