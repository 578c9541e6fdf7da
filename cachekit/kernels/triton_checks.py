"""No Triton kernel is trusted before it has matched torch on this kind of GPU."""

from collections.abc import Callable, Hashable
from typing import TypeVar

import torch

from cachekit.kernels.compiler import switched_off
from cachekit.kernels.verdicts import Verdict, is_capturing, warning

T = TypeVar("T")
verdicts: dict[tuple[str, torch.device, Hashable], Verdict] = {}


def checked(
    name: str, device: torch.device, variant: Hashable, check: Callable[[], None], launch: Callable[[], T]
) -> T | None:
    """What `launch` returns, or None if torch must serve. `check` raises if the kernel is wrong for this `variant`."""
    verdict = verdicts.get(key := (name, device, variant))
    if not (verdict and verdict.passed) and (switched_off() or is_capturing(device)):
        return None
    verdict = verdict or verdicts.setdefault(key, Verdict(device, name, variant))
    if not verdict.skips():
        with verdict.guard(warning(f"cachekit's CUDA {name} is not available ({{}}). It uses torch's.")):
            if not verdict.passed:
                with torch.autocast(device.type, enabled=False):
                    check()
                verdict.keep()
            return launch()  # a check that has passed does not say that Triton can still compile
    return None


def noise_on(device: torch.device) -> Callable[..., torch.Tensor]:
    """Draws normal numbers, or mostly True, from a generator that is not the user's."""
    generator = torch.Generator().manual_seed(0)

    def noise(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        drawn = torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)
        return (drawn > -1 if dtype == torch.bool else drawn).to(device, dtype)

    return noise


def require_near(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    if not (error := float((found.float() - expected).norm() / expected.norm())) < tolerance:
        raise ArithmeticError(f"it is off by {error:.1%}")
