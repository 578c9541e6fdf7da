"""The self-check of every fast path: a kernel, a form of the step, a compiled step or a replay.

Each is compared with the plain way on first use. If that or a later use fails, it is reported once and the plain way
takes over.

    if not verdict.skips():
        with verdict.guard(warning("The fast way failed: {}")):
            if not verdict.passed:
                compare()  # raises if the two differ
                verdict.keep()
            return fast()
    return plain()
"""

import os
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

from cachekit.errors import one_line
from cachekit.kernels.compiler import switched_off
from cachekit.kernels.disk import cache_folder, file_name, keep_file

T = TypeVar("T")
Report = Callable[[str, Exception], None]  # takes a failure's reason and its error
_PAUSE = 4  # uses that are skipped after running out of memory, and this many times more after each further time
triton_verdicts: dict[tuple[str, torch.device, Hashable], "Verdict"] = {}


class Verdict:
    """What is known of one fast path. With `facts` that describe it, a pass is also noted on disk for later processes.

    A failure is not noted there: its cause may go away, and its warning should be seen.
    """

    def __init__(self, device: torch.device, *facts: object) -> None:
        self.device = device
        self.file = cache_folder() / "verdicts" / file_name(device, *facts) if facts else None
        self.failure: str | None = None  # the reason, once it has failed for good
        self._pause = self._left_to_skip = 0

    @cached_property
    def passed(self) -> bool:
        return self.file is not None and os.path.isfile(self.file)

    def keep(self) -> None:
        """Note that the check has passed."""
        self.passed, self._pause = True, 0
        if self.file is not None:
            keep_file(self.file, b"")

    def skips(self) -> bool:
        """Whether to take the plain way this time. Each call counts towards the end of a pause."""
        if self._left_to_skip:
            self._left_to_skip -= 1
            return True
        return self.failure is not None

    @contextmanager
    def guard(self, report: Report | None = None, waits_for_memory: bool = False) -> Iterator[None]:
        """Takes an error in the block as the fast path's failure. The code after the block then runs.

        A lack of memory is not the fast path's fault. It is raised, or with `waits_for_memory` it starts a pause.
        """
        earlier = sys.exception()
        try:
            yield
        except Exception as error:  # a compiler, a driver or a model's code can fail in any way
            reason, lacks_memory = one_line(error)[:300].rstrip("."), _is_out_of_memory(error, earlier)
            if is_capturing(self.device) or (lacks_memory and not waits_for_memory):
                raise
            is_news = not (lacks_memory and self._pause)
            if lacks_memory:
                self._pause = self._left_to_skip = _PAUSE * (self._pause or 1)
            else:
                self.passed, self.failure = False, reason
            if report is not None and is_news:
                report(reason, error)


def warning(text: str) -> Report:
    """Warns with the reason in place of the `{}` in `text`."""
    return lambda reason, error: warnings.warn(text.format(reason), stacklevel=1)


def is_capturing(device: torch.device) -> bool:
    """Then no check can read its result back, and an error may be the capture's fault."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _is_out_of_memory(error: BaseException | None, earlier: BaseException | None) -> bool:
    """The driver and cuBLAS say so only in words. Ending a capture that has failed can raise a second error."""
    if error is None or error is earlier:  # which the caller was already handling
        return False
    if isinstance(error, RuntimeError) and ("out of memory" in str(error) or "ALLOC_FAILED" in str(error)):
        return True
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or _is_out_of_memory(error.__context__, earlier)


def checked(
    name: str, device: torch.device, variant: Hashable, check: Callable[[], None], launch: Callable[[], T]
) -> T | None:
    """No Triton kernel is trusted before it has matched torch on this kind of GPU.

    Gives what `launch` returns, or None if torch must serve. `check` raises if the kernel is wrong for this `variant`.
    """
    verdict = triton_verdicts.get(key := (name, device, variant))
    if not (verdict and verdict.passed) and (switched_off() or is_capturing(device)):
        return None
    verdict = verdict or triton_verdicts.setdefault(key, Verdict(device, name, variant))
    if not verdict.skips():
        with verdict.guard(warning(f"cachekit's CUDA {name} is not available ({{}}). It uses torch's.")):
            if not verdict.passed:
                with torch.autocast(device.type, enabled=False):
                    check()
                verdict.keep()
            return launch()  # a check that has passed does not say that Triton can still compile
    return None


@contextmanager
def unobserved() -> Iterator[None]:
    """For a check in the middle of a forward, which must not become part of a recording."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def noise_on(device: torch.device) -> Callable[..., torch.Tensor]:
    """Draws normal numbers, or mostly True, from a generator that is not the user's."""
    generator = torch.Generator().manual_seed(0)

    def noise(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        drawn = torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)
        return (drawn > -1 if dtype == torch.bool else drawn).to(device, dtype)

    return noise


def require_near(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    if not (error := float((found.float() - expected).norm() / expected.norm().clamp(min=1e-20))) < tolerance:
        raise ArithmeticError(f"it is off by {error:.1%}")
