import gc
import os
import re
import sys
from functools import cache
from pathlib import Path

os.environ["CACHEKIT_CHECK_ADDRESSES"] = "1"

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported, which transformers does

import transformers

from cachekit.kernels import compiler, verdicts
from tests import rounding

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
transformers.logging.set_verbosity_error()
torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False  # or convolutions on a GPU are too coarse for the oracle


@pytest.fixture(autouse=True, scope="session")
def shared_bytecode(tmp_path_factory):
    """Where Python may write none beside the source, each child process would compile torch and transformers anew."""
    folder = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patches:
        if sys.dont_write_bytecode:
            shared = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
            patches.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
            patches.setenv("PYTHONPYCACHEPREFIX", str(shared / "bytecode"))
        yield


@pytest.fixture(autouse=True, scope="module")
def frozen_imports():
    """A garbage collection would otherwise walk all of torch and transformers, which takes a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def nothing_is_followed():
    with rounding.until_the_test_ends:
        yield


@pytest.fixture(autouse=True)
def no_verdicts(monkeypatch, tmp_path_factory):
    """A check that passed in one test must not vouch for a fault that another plants."""
    folder = cache(lambda: tmp_path_factory.mktemp("checks"))
    monkeypatch.setattr(verdicts, "cache_folder", folder)


@pytest.fixture(params=["avx2", "avx512"])
def registers(request, monkeypatch, tmp_path):
    """LLVM can build either arrangement of the kernel for any processor."""
    build = compiler._compile
    monkeypatch.setenv("CACHEKIT_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "_compile", lambda *args, wide: build(*args, request.param == "avx512"))
    compiler.kernel_for.cache_clear()
    yield
    compiler.kernel_for.cache_clear()


def pytest_collection_modifyitems(config, items):
    if config.args_source is config.ArgsSource.TESTPATHS:
        lines = Path(__file__).with_name("costly.txt").read_text().splitlines()
        costly = re.compile("|".join(line for line in lines if not line.startswith("#")))
        config.hook.pytest_deselected(items=[item for item in items if costly.search(item.nodeid)])
        items[:] = [item for item in items if not costly.search(item.nodeid)]


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports leaks


def pytest_addoption(parser):
    parser.addoption("--examples", type=int, default=4, help="scales the random runs of the property tests")
