"""Computes products in float32 on a processor that has no arithmetic for 16-bit floats.

There torch converts each number every time it is used, which takes 5 to 20 times as long as converting it once.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F

from cachekit.model.storage import PLAIN, require_storage

_NOT_WIDENED = 8  # rows up to which converting a matrix costs more than it saves
_PIECE = 1 << 21  # numbers of a matrix that exist in float32 at a time


@cache
def is_emulated(dtype: torch.dtype) -> bool:
    """Whether torch has to emulate products in this dtype. Only x86 has been measured."""
    if dtype not in (torch.bfloat16, torch.float16) or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    if dtype is torch.bfloat16:
        return not torch.cpu._is_avx512_bf16_supported()
    return not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported())


def _widened_linear(input: Any, weight: Any, bias: Any = None) -> torch.Tensor | None:
    return _matmul(input, weight.T, bias) if _alike(input, weight) and weight.ndim == 2 else None


def _addmm(bias: Any, input: Any, matrix: Any) -> torch.Tensor | None:
    return _matmul(input, matrix, bias) if _alike(bias, input, matrix) and input.ndim == matrix.ndim == 2 else None


def _bmm(left: Any, right: Any) -> torch.Tensor | None:
    return _matmul(left, right) if _alike(left, right) and left.ndim == right.ndim == 3 else None


def _matmul(left: Any, right: Any, bias: Any = None) -> torch.Tensor | None:
    if not (
        _alike(left, right)
        and min(left.ndim, right.ndim) >= 2
        and left.shape[-1] == right.shape[-2]
        and (right.ndim == 2 or left.shape[:-2] == right.shape[:-2])
        and (bias is None or (_alike(left, bias) and bias.shape == right.shape[1:]))
        and left.shape[0 if right.ndim == 2 else -2 : -1].numel() > _NOT_WIDENED
    ):
        return None
    output = left.new_empty(*left.shape[:-1], right.shape[-1])
    _multiply(left, right, bias, output)
    return output


def _experts(input: Any, matrices: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """Each matrix multiplies the rows up to its entry in `offs`."""
    if not (
        _alike(input, matrices)
        and bias is out_dtype is None
        and offs is not None
        and (input.ndim, matrices.shape[:-1]) == (2, (*offs.shape, input.shape[-1]))
        and len(input) > _NOT_WIDENED
    ):
        return None
    output = input.new_zeros(len(input), matrices.shape[2])
    for matrix, (start, stop) in zip(matrices, pairwise([0, *offs.tolist()]), strict=True):
        if stop - start > _NOT_WIDENED:
            _multiply(input[start:stop], matrix, None, output[start:stop])
        elif stop > start:
            output[start:stop] = input[start:stop] @ matrix
    return output


def _convolved(function: Any, input: Any, weight: Any, bias: Any = None, *args: Any, **options: Any) -> Any:
    """Along one axis, as before a recurrent layer. torch would take such channels one by one."""
    if not (_alike(input, weight) and weight.ndim == 3 and (bias is None or _alike(input, bias))):
        return None
    wide = input.float(), weight.float(), None if bias is None else bias.float()
    return function(*wide, *args, **options).to(input.dtype)


def has_codes(function: Any, args: tuple[Any, ...]) -> bool:
    """Whether it is a long product with quanto's 8-bit weights or bitsandbytes' 4-bit ones."""
    if function is F.linear:
        is_known = len(args) > 1 and type(args[1]).__name__ == "WeightQBytesTensor"
    else:
        is_known = type(function) is torch._ops.OpOverload and function.name() == "bitsandbytes::gemm_4bit"
    return is_known and _alike(args[0]) and args[0].shape[:-1].numel() > _NOT_WIDENED


def with_codes(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    if function is F.linear:
        wide = widened(function, (args[0], args[1].dequantize(), *args[2:]), kwargs)
        return function(*args, **kwargs) if wide is None else wide
    # It decodes the weights to the dtype of the input.
    options = kwargs if (bias := kwargs.get("bias")) is None else kwargs | {"bias": bias.float()}
    return function(args[0].float(), *args[1:], **options).to(args[0].dtype)


def _alike(*tensors: Any) -> bool:
    for tensor in tensors:
        if not (type(tensor) in PLAIN and tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested):
            return False
    return all(tensor.dtype is tensors[0].dtype for tensor in tensors) and is_emulated(tensors[0].dtype)


def _multiply(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None, output: torch.Tensor) -> None:
    if right.ndim == 2:
        left, step = left.float(), max(_PIECE // max(len(right), 1), 1)
        for start in range(0, right.shape[1], step):
            own = slice(start, start + step)
            output[..., own] = F.linear(left, right[:, own].T.float(), None if bias is None else bias[own].float())
    elif max(left.numel(), right.numel(), output.numel()) > _PIECE:
        for own_left, own_right, own_output in zip(left, right, output, strict=True):
            _multiply(own_left, own_right, None, own_output)
    else:
        output.copy_(left.float() @ right.float())


# Each returns None for a call that it leaves to torch.
WIDENED: dict[Any, Callable[..., torch.Tensor | None]] = {
    F.linear: _widened_linear,
    torch.addmm: _addmm,
    torch.bmm: _bmm,
    torch.matmul: _matmul,
    torch.Tensor.matmul: _matmul,
    torch._grouped_mm: _experts,
    torch.conv1d: partial(_convolved, torch.conv1d),
    torch.convolution: partial(_convolved, torch.convolution),
}


def widened(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
    """What `function`, one of `WIDENED`, returns for these arguments. None if torch should compute it."""
    if function in (torch.conv1d, torch.convolution):
        served = bool(args)
    elif function is torch._grouped_mm:
        served = len(args) >= 2
    else:  # not with `out`, `alpha` and the like
        served = len(args) == 2 + (function is torch.addmm) and not kwargs
        served |= function is F.linear and len(args) >= 2 and kwargs.keys() <= {"bias"}
    require_storage(*args, *kwargs.values())
    return WIDENED[function](*args, **kwargs) if served else None
