"""No Triton kernel is trusted before it has matched torch on this kind of GPU."""

import warnings
from collections.abc import Callable, Hashable
from typing import TypeVar

import torch

from cachekit.errors import one_line
from cachekit.kernels.compiler import switched_off
from cachekit.kernels.verdicts import Verdict

T = TypeVar("T")
verdicts: dict[tuple[str, torch.device, Hashable], bool] = {}


def checked(
    name: str, device: torch.device, variant: Hashable, check: Callable[[], None], launch: Callable[[], T]
) -> T | None:
    """What `launch` returns, or None if torch must serve. `check` raises if the kernel is wrong for this `variant`."""
    if (works := verdicts.get((name, device, variant))) is False:
        return None
    if works is None and (switched_off() or _is_capturing(device)):
        return None  # a check reads its result back
    try:
        if works is None and not (verdict := Verdict(device, name, variant)).passed:
            with torch.autocast(device.type, enabled=False):
                check()
            verdict.keep()
        result = launch()  # a check that has passed does not say that Triton can still compile
    except Exception as failure:  # Triton may be missing, or refuse this shape on this GPU
        if isinstance(failure, torch.OutOfMemoryError) or _is_capturing(device):
            raise  # the kernel may not be at fault
        verdicts[name, device, variant] = False
        reason = one_line(failure)[:200]
        warnings.warn(f"cachekit's CUDA {name} is not available ({reason}). It uses torch's.", stacklevel=1)
        return None
    if works is None:
        verdicts[name, device, variant] = True
    return result


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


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
