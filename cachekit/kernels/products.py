"""`F.linear` for the rows of a decode step, and the switch that sends a forward's products to faster code."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from cachekit.kernels import compiler
from cachekit.kernels.compiler import kernel_for, processor, thread_team
from cachekit.kernels.interface import DTYPES, LINEAR_ARGUMENTS, LINEAR_STEP, LinearRowsVariant, LinearVariant
from cachekit.kernels.widened import WIDENED, is_emulated, widened
from cachekit.model.storage import PLAIN, require_contiguous_storage, require_storage

FEW_ROWS = 16  # up to here, each number of rows has a kernel of its own
MAX_ROWS = 128  # beyond, torch's BLAS is as fast
_SKYLAKES = ("skylake-avx512", "cascadelake")


def linear(input: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
    """Falls back on torch for whatever the kernel does not serve. Records no gradient."""
    output = _by_kernel(input, weight, bias)
    return F.linear(input, weight, bias) if output is None else output


def _by_kernel(input: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor | None:
    shape, sizes, dtype, threads = input.shape, weight.shape, input.dtype, torch.get_num_threads()
    if (
        type(input) is torch.Tensor
        and type(weight) in PLAIN
        and weight.layout is torch.strided
        and len(sizes) == 2
        and shape[-1:] == sizes[1:]
        and 0 < (count := input.numel()) <= MAX_ROWS * sizes[1]
        and sizes[1] % LINEAR_STEP == 0
        and dtype is weight.dtype
        and dtype in DTYPES
        and (input.is_cpu and weight.is_cpu and input.is_contiguous() and weight.is_contiguous())
        and (
            bias is None
            or (
                type(bias) in PLAIN
                and bias.dtype is dtype
                and bias.is_cpu
                and bias.shape == sizes[:1]
                and bias.is_contiguous()
            )
        )
        and (threads == 1 or thread_team())
        and (kernel := kernel_for(_variant(DTYPES[dtype], rows := count // sizes[1], bias is not None)))
    ):
        require_contiguous_storage(*((input, weight) if bias is None else (input, weight, bias)))
        output = input.new_empty((*shape[:-1], sizes[0]))
        addresses = input.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr(), output.data_ptr()
        compiler.launch(
            kernel, LINEAR_ARGUMENTS.pack(0, 0, thread_team(), threads, *addresses, rows, sizes[1], sizes[0])
        )
        return output
    require_storage(input, weight, bias)
    return None


def _variant(dtype: str, rows: int, bias: bool) -> LinearVariant | LinearRowsVariant:
    return LinearVariant(dtype, rows, bias) if rows <= FEW_ROWS else LinearRowsVariant(dtype, bias)


class _FastLinear(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and _may_replace():
            func = linear
        return func(*args, **kwargs) if kwargs else func(*args)


class _Widened(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in WIDENED and _may_replace():
            output = _by_kernel(*args, **kwargs or {}) if func is F.linear else None
            if output is not None or (output := widened(func, args, kwargs or {})) is not None:
                return output
        return func(*args, **kwargs) if kwargs else func(*args)


def _may_replace() -> bool:
    return not (torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))


def reads_one_stream(dtype: torch.dtype) -> bool:
    """Whether one row's product was measured to be fastest with the weights read in order, as torch reads them."""
    return dtype is torch.float32 and processor() == "znver3"


def kernel_pays(dtype: torch.dtype, rows: int) -> bool:
    """Where the kernel was measured to beat torch, whose BLAS has no tuned small products for AMD Zen."""
    if rows > MAX_ROWS or compiler.switched_off():
        return False
    if rows == torch.get_num_threads() == 1 and reads_one_stream(dtype):
        return False
    return processor().startswith("znver") or is_emulated(dtype) or (4 <= rows <= FEW_ROWS and processor() in _SKYLAKES)


def fast_products(device: torch.device, dtype: torch.dtype, rows: int) -> AbstractContextManager[Any]:
    """Within the block, on this thread, compute a forward's products in whichever way is fastest for `rows` tokens.

    Watching every torch call costs a tenth of a small model's step, which the other way must win back.
    """
    if device.type != "cpu":
        return nullcontext()
    if rows > FEW_ROWS and is_emulated(dtype):
        return _Widened()
    return _FastLinear() if kernel_pays(dtype, rows) else nullcontext()
