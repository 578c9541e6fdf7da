import os
from collections import Counter
from functools import cache
from zlib import crc32

os.environ["CACHEKIT_CHECK_ADDRESSES"] = "1"

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported, which transformers does

import transformers

from cachekit.kernels import compiler, verdicts
from tests import rounding
from tests.slow import NOT_QUICK, STRIDES

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
transformers.logging.set_verbosity_error()
torch.set_num_threads(1)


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


def pytest_addoption(parser):
    parser.addoption("--examples", type=int, default=4, help="scales the random runs of the property tests")
    parser.addoption("--all", action="store_true", help="runs every case of the tests in tests/slow.py")
    parser.addoption("--quick", action="store_true", help="runs one case of each test, and none of those in slow.py")


def pytest_collection_modifyitems(config, items):
    cases, seen, kept, left = Counter(item.originalname for item in items), Counter(), [], []
    for item in items:
        name = item.originalname
        stride = 1 if config.getoption("--all") else min(STRIDES.get(name, 1), cases[name])
        if config.getoption("--quick"):
            stride = 0 if name in STRIDES or {name, item.path.name} & NOT_QUICK else cases[name]
        # Each test starts at another case, so that together they cover every kind of cache.
        (kept if stride and (seen[name] - crc32(name.encode())) % stride == 0 else left).append(item)
        seen[name] += 1
    items[:] = kept
    config.hook.pytest_deselected(items=left)
