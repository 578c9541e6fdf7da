"""`F.linear` for the few rows of a decode step."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from cachekit.kernels import compiler
from cachekit.kernels.compiler import kernel_for, processor, thread_team
from cachekit.kernels.interface import DTYPES, LINEAR_ARGUMENTS, LINEAR_STEP, LinearVariant

MAX_ROWS = 8
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def linear(input: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
    """Falls back on torch for whatever the kernel does not serve. Records no gradient."""
    shape, sizes, dtype, threads = input.shape, weight.shape, input.dtype, torch.get_num_threads()
    if (
        type(input) is torch.Tensor
        and type(weight) in _PLAIN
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
                type(bias) in _PLAIN
                and bias.dtype is dtype
                and bias.is_cpu
                and bias.shape == sizes[:1]
                and bias.is_contiguous()
            )
        )
        and (threads == 1 or thread_team())
        and (kernel := kernel_for(LinearVariant(DTYPES[dtype], count // sizes[1], bias is not None)))
    ):
        output = input.new_empty((*shape[:-1], sizes[0]))
        addresses = input.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr(), output.data_ptr()
        compiler.launch(kernel, LINEAR_ARGUMENTS.pack(0, thread_team(), threads, *addresses, sizes[1], sizes[0]))
        return output
    return F.linear(input, weight, bias)


class _FastLinear(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not (torch.compiler.is_compiling() or torch.is_grad_enabled()):
            func = func if torch.is_autocast_enabled("cpu") else linear
        return func(*args, **kwargs) if kwargs else func(*args)


def kernel_pays() -> bool:
    """torch's BLAS has no tuned small products for AMD Zen. Other processors have not been measured."""
    return processor().startswith("znver")


def fast_products(device: torch.device, dtype: torch.dtype, rows: int) -> AbstractContextManager[Any]:
    """Within the block, on this thread, send small linear layers to the kernel where that pays.

    Watching every torch call costs a tenth of a small model's step. The kernel must win that back.
    """
    pays = device.type == "cpu" and rows <= MAX_ROWS and kernel_pays()
    if pays and (rows, torch.get_num_threads(), dtype, processor()) == (1, 1, torch.float32, "znver3"):
        pays = False  # the one case where torch was measured to be as fast
    return _FastLinear() if pays else nullcontext()
