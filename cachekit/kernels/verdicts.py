"""Remembers on disk which checks have passed, so that no token waits for one twice on a machine."""

from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import torch
import xxhash

from cachekit.kernels.compiler import cache_folder, instruction_set

_PACKAGES = ("torch", "transformers", "triton", "llvmlite")


class Verdict:
    """That the check which `facts` describe has passed. Their `repr` must be the same in every process.

    A failure is not kept: its cause may go away, and its warning should be seen.
    """

    def __init__(self, device: torch.device, *facts: object) -> None:
        name = xxhash.xxh3_128_hexdigest(repr((_software(), _hardware(device), facts)).encode())
        self.file = cache_folder() / "verdicts" / name

    @property
    def passed(self) -> bool:
        with suppress(OSError):
            return self.file.is_file()
        return False

    def keep(self) -> None:
        with suppress(OSError):  # without a writable folder, the next process checks again
            self.file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.file.touch()


@cache
def _software() -> tuple[object, ...]:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    versions = [[found.version for found in metadata.distributions(name=name)] for name in _PACKAGES]
    return xxhash.xxh3_128_hexdigest(b"".join(map(Path.read_bytes, sources))), versions


def _hardware(device: torch.device) -> tuple[object, ...]:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device), torch.version.cuda
    return device.type, instruction_set()
