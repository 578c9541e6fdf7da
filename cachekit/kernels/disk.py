"""The folder that keeps kernels, compiled steps and verdicts for later processes. Everything works without it."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm
import platformdirs
import safer
import torch
import xxhash

from cachekit.versions import installed_versions

_PACKAGES = ("torch", "transformers", "triton", "llvmlite")


def cache_folder() -> Path:
    if named := os.environ.get("CACHEKIT_CACHE"):
        return Path(named)
    with suppress(RuntimeError):
        if (folder := platformdirs.user_cache_path("cachekit", appauthor=False)).is_absolute():
            return folder
    # There is no home, as for a container's nameless user. In a shared folder others could plant code, so this is one
    # that cannot exist.
    return Path(os.devnull, "cachekit")


def keep_file(path: Path, data: bytes) -> None:
    """Writes it whole or not at all. Without a writable folder, the next process does the work again."""
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with safer.open(path, "wb", temp_file=True) as file:
            file.write(data)


def file_name(device: torch.device, *facts: object) -> str:
    """For what holds only with this hardware and software. The `repr` of `facts` must be the same in every process."""
    hardware: tuple[object, ...] = device.type, instruction_set()
    if device.type == "cuda":
        hardware += torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device), torch.version.cuda
    return xxhash.xxh3_128_hexdigest(repr((_software(), hardware, facts)).encode())


def instruction_set() -> tuple[str, str, str]:
    """What native code on disk is filed under. In a virtual machine, a processor may lack some of its features."""
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


@cache
def _software() -> tuple[object, ...]:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    versions = list(map(installed_versions, _PACKAGES))
    return xxhash.xxh3_128_hexdigest(b"".join(map(Path.read_bytes, sources))), versions
