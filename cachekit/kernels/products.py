"""Sends a CPU forward's products to faster code: to a kernel for the rows of a decode step, or to float32."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from cachekit.kernels import compiler, widening
from cachekit.kernels.compiler import kernel_for, processor, thread_team, threads_for
from cachekit.kernels.emit import has_instructions, multiplies_pairs
from cachekit.kernels.interface import (
    DTYPES,
    GROUPED_ARGUMENTS,
    JOINED,
    LINEAR_ARGUMENTS,
    MATRIX_FIELDS,
    GroupedVariant,
    LinearVariant,
)
from cachekit.model.storage import PLAIN, is_plain, require_contiguous_storage, require_storage

FEW_ROWS = 16  # up to here, each number of rows has a kernel of its own
MAX_ROWS = 128  # in one run of the kernel. Beyond, torch's BLAS is as fast, unless `_outruns_blas`
_ROWS_A_MATRIX = 48  # on average. Beyond, a BLAS is faster than the grouped kernel
_WEIGHTS_A_THREAD = 8192
_LONG_WEIGHTS = 1 << 16  # with fewer, several runs of the kernel cost more than they save
_SKYLAKES = ("skylake-avx512", "cascadelake")


def linear(input: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
    """Falls back on torch for whatever the kernel does not serve. Records no gradient."""
    output = linear_by_kernel(input, weight, bias)
    return F.linear(input, weight, bias) if output is None else output


def linear_by_kernel(input: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor | None:
    shape, sizes, dtype = input.shape, weight.shape, input.dtype
    if 0 in shape:  # as for an expert that no token has chosen
        return None
    if (
        type(input) is torch.Tensor
        and type(weight) in PLAIN
        and weight.layout is torch.strided
        and len(sizes) == 2
        and shape[-1:] == sizes[1:]
        and (
            (rows := input.numel() // sizes[1]) <= MAX_ROWS
            or (weight.numel() >= _LONG_WEIGHTS and _outruns_blas(dtype))
        )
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
        and (thread_team() or torch.get_num_threads() == 1)
        and (variant := linear_variant(dtype, min(rows, MAX_ROWS), sizes[1], sizes[0]))
        and (kernel := kernel_for(variant))
    ):
        require_contiguous_storage(*((input, weight) if bias is None else (input, weight, bias)))
        output = input.new_empty((*shape[:-1], sizes[0]))
        pieces: Any = [(input, output)]
        if rows > MAX_ROWS:  # so that a piece stays in the processor's cache
            pieces = zip(*(own.view(rows, -1).split(MAX_ROWS) for own in (input, output)), strict=True)
        for given, result in pieces:
            matrix = weight.data_ptr(), 0 if bias is None else bias.data_ptr(), result.data_ptr(), sizes[0], 0
            words = linear_arguments(given.data_ptr(), given.numel() // sizes[1], sizes[1], [matrix])
            compiler.launch(kernel, LINEAR_ARGUMENTS.pack(*words), given, weight, bias, result)
        return output
    require_storage(input, weight, bias)
    return None


def linear_variant(
    dtype: torch.dtype, rows: int, inputs: int, outputs: int, transposed: bool = False
) -> LinearVariant | None:
    """None if no kernel takes these sizes."""
    if rows > FEW_ROWS:
        return None if transposed or inputs % 32 or rows > MAX_ROWS else LinearVariant(DTYPES[dtype], 0, 32)
    if transposed:
        return None if inputs % 4 or outputs % 16 else LinearVariant(DTYPES[dtype], rows, 4, True)
    return next((LinearVariant(DTYPES[dtype], rows, step) for step in (32, 8, 4) if inputs % step == 0), None)


def linear_arguments(input: Any, rows: int, inputs: int, matrices: list[tuple[Any, Any, Any, int, Any]]) -> list[Any]:
    """Each matrix is its `MATRIX_FIELDS`."""
    threads = threads_for(inputs * sum([matrix[3] for matrix in matrices]) // _WEIGHTS_A_THREAD)
    unused = [0] * (len(MATRIX_FIELDS) * (JOINED - len(matrices)))
    return [0, 0, thread_team(), threads, input, rows, inputs, *chain.from_iterable(matrices), *unused]


def grouped_by_kernel(input: Any, matrices: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """`torch._grouped_mm`, or None if the kernel does not serve it."""
    if not (
        all(is_plain(own) and own.is_cpu and own.numel() for own in (input, matrices, offs))
        and bias is out_dtype is None
        and (input.ndim, input.dtype, offs.dtype, offs.stride()) == (2, matrices.dtype, torch.int32, (1,))
        and matrices.shape[:-1] == (len(offs), input.shape[1])
        and (thread_team() or torch.get_num_threads() == 1)
        and (variant := grouped_variant(input.dtype, len(input), matrices.shape, matrices.stride()))
        and (kernel := kernel_for(variant))
    ):
        return None
    require_storage(input, matrices, offs)
    input, output = input.contiguous(), input.new_empty(len(input), matrices.shape[2])
    addresses = [own.data_ptr() for own in (input, matrices, offs, output)]
    arguments = grouped_arguments(addresses, len(input), matrices.shape, matrices.stride(0) * input.itemsize)
    compiler.launch(kernel, GROUPED_ARGUMENTS.pack(*arguments), output, input, matrices, offs, outputs=1)
    return output


def bmm_by_kernel(left: Any, right: Any, **options: Any) -> torch.Tensor | None:
    if options or not (is_plain(left) and left.ndim == 3 and left.numel() and (rows := left.shape[1]) <= FEW_ROWS):
        return None
    ends = torch.arange(rows, len(left) * rows + 1, rows, dtype=torch.int32, device="cpu")
    output = grouped_by_kernel(left.flatten(0, 1), right, ends)
    return None if output is None else output.view(len(left), rows, -1)


def _matmul_by_kernel(left: Any, right: Any, **options: Any) -> torch.Tensor | None:
    """Of two matrices, as in a model's own loop over its experts."""
    if options or not (is_plain(left) and is_plain(right) and left.ndim == right.ndim == 2):
        return None
    return None if (output := bmm_by_kernel(left[None], right[None])) is None else output[0]


def grouped_variant(
    dtype: torch.dtype, rows: int, shape: Sequence[int], strides: Sequence[int]
) -> GroupedVariant | None:
    """For matrices `[count, inputs, outputs]`. None if no kernel takes them."""
    (count, inputs, outputs), transposed = shape, strides[1] != 1
    if dtype not in DTYPES or rows > count * _ROWS_A_MATRIX:
        return None
    if tuple(strides[1:]) != ((outputs, 1) if transposed else (1, inputs)):
        return None
    variant = linear_variant(dtype, 1, inputs, outputs, transposed)
    return variant and GroupedVariant(variant)


def grouped_arguments(addresses: list[Any], rows: int, shape: Sequence[int], spacing: int) -> list[Any]:
    (input, matrices, ends, output), (count, inputs, outputs) = addresses, shape
    threads = threads_for(min(count, rows) * inputs * outputs // _WEIGHTS_A_THREAD)
    matrix = matrices, 0, output, outputs, 0
    return [0, 0, thread_team(), threads, input, rows, inputs, *matrix, ends, count, spacing, 0, 0]


# Each returns None for a call that it leaves to torch.
BY_KERNEL: dict[Any, Callable[..., torch.Tensor | None]] = {
    F.linear: linear_by_kernel,
    torch.bmm: bmm_by_kernel,
    torch.Tensor.matmul: _matmul_by_kernel,
    torch._grouped_mm: grouped_by_kernel,
}


class Products(TorchFunctionMode):
    """A mode that decides how products are computed. The outermost one has the say."""


class _ByKernel(Products):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in BY_KERNEL and (output := _by_kernel(func, args, kwargs)) is not None:
            return output
        return func(*args, **kwargs) if kwargs else func(*args)


class _Widened(Products):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in widening.WIDENED and _may_replace():
            output = _by_kernel(func, args, kwargs) if func in BY_KERNEL else None
            if output is not None or (output := widening.widened(func, args, kwargs or {})) is not None:
                return output
        if widening.has_codes(func, args) and _may_replace():
            return widening.with_codes(func, args, kwargs or {})
        return func(*args, **kwargs) if kwargs else func(*args)


def _by_kernel(function: Any, args: Any, kwargs: Any) -> torch.Tensor | None:
    is_usual = function is F.linear or len(args) == 2  # or it names its matrices, or gives a dtype
    return BY_KERNEL[function](*args, **kwargs or {}) if is_usual and _may_replace() else None


def _may_replace() -> bool:
    return not (torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))


def reads_one_stream(dtype: torch.dtype) -> bool:
    """Whether one row's product was measured to be fastest with the weights read in order, as torch reads them."""
    return dtype is torch.float32 and processor() == "znver3"


def _outruns_blas(dtype: torch.dtype) -> bool:
    """For any number of rows. On AMD Zen, torch gains from AVX-512 only in bfloat16."""
    return dtype is not torch.bfloat16 and has_instructions("avx512f") and processor().startswith("znver")


def kernel_pays(dtype: torch.dtype, rows: int) -> bool:
    """Where the kernel was measured to beat torch, whose BLAS has no tuned small products for AMD Zen."""
    if compiler.switched_off():
        return False
    if rows > MAX_ROWS:
        return _outruns_blas(dtype)
    is_emulated = widening.is_emulated(dtype)
    if dtype is torch.bfloat16 and multiplies_pairs():
        return True
    if rows > FEW_ROWS and dtype.itemsize < 4 and not is_emulated:  # torch has instructions that it lacks
        return False
    if rows == torch.get_num_threads() == 1 and reads_one_stream(dtype):
        return False
    return processor().startswith("znver") or is_emulated or (4 <= rows <= FEW_ROWS and processor() in _SKYLAKES)


def fast_products(device: torch.device, dtype: torch.dtype, rows: int) -> AbstractContextManager[Any]:
    """Within the block, on this thread, compute a forward's products in whichever way is fastest for `rows` tokens.

    Watching every torch call costs a tenth of a small model's step, which the other way must win back.
    """
    if device.type != "cpu" or isinstance(torch.overrides._get_current_function_mode(), Products):
        return nullcontext()
    if rows > FEW_ROWS and widening.is_emulated(dtype):
        return _Widened()
    return _ByKernel() if kernel_pays(dtype, rows) else nullcontext()
