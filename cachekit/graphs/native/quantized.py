"""Products with quantized weights. The kernel reads the codes, which is faster than their libraries' operators."""

from functools import cache
from math import prod
from typing import Any

import torch

from cachekit.graphs.native.calls import Calls, Matrix, Product, Shape, is_dense, new_view, require
from cachekit.graphs.recorder import View
from cachekit.kernels.emit import has_instructions, multiplies_pairs
from cachekit.kernels.interface import CODES_STEP, DTYPES, REPACKED_OUTPUTS, LinearVariant
from cachekit.kernels.products import FEW_ROWS


def _product(calls: Calls, x: View, matrix: Matrix, **form: Any) -> None:
    rows, out = prod(x.shape[:-1]), matrix.out
    require(has_instructions("avx2") and rows <= FEW_ROWS and x.shape[-1] % CODES_STEP == 0)
    require(out.dtype is x.dtype and x.dtype in (torch.bfloat16, torch.float16))  # it is not as exact as float32
    require(is_dense(out) and is_dense(matrix.weight))
    x, out = (View(*own[:3], (rows, own.shape[-1]), (own.shape[-1], 1)) for own in (calls.dense(x), out))
    calls.append(Product(LinearVariant(DTYPES[x.dtype], rows, CODES_STEP, **form), x, [matrix._replace(out=out)]))


def _eight_bits(calls: Calls, out: View, x: View, codes: View, scales: View) -> None:
    require((codes.dtype, codes.shape, scales.shape) == (torch.int8, (out.shape[-1], x.shape[-1]), (out.shape[-1], 1)))
    _product(calls, x, Matrix(codes, None, out, calls.dense(scales, out.dtype)), bits=8)


def _four_bits(
    calls: Calls, out: View, x: View, codes: View, shape: Shape, scales: View, block: int, kind: str, bias: Any = None
) -> None:
    """With double quantization it has more arguments, and stays with its library."""
    require(tuple(shape) == (out.shape[-1], x.shape[-1]) and block % CODES_STEP == 0 == shape[1] % block)
    require((codes.dtype, 2 * prod(codes.shape)) == (torch.uint8, prod(shape)))
    require(scales.shape == (prod(shape) // block,) and (bias is None or bias.shape == out.shape[-1:]))
    matrix = Matrix(codes, bias and calls.dense(bias, out.dtype), out, calls.dense(scales, torch.float32))
    _product(calls, x, matrix, bits=4, levels=_levels(kind), block=block)


def _repacked(
    calls: Calls, out: View, x: View, codes: View, shape: Shape, scales: View, table: View, block: int
) -> None:
    """Whatever the model's dtype, this operator computes in bfloat16. It takes the kind of codes from the table."""
    require(multiplies_pairs() and x.dtype.itemsize == 2)
    require(tuple(shape) == (out.shape[-1], x.shape[-1]) and shape[0] % REPACKED_OUTPUTS == 0)
    require(block % 4 == 0 == shape[1] % block and scales.shape == (shape[1] // block, shape[0]))
    require(prod(codes.shape) * codes.dtype.itemsize * 2 == prod(shape))
    levels = _levels("fp4" if _second_number(table) > 0 else "nf4")
    result = out if out.dtype is torch.bfloat16 else new_view(torch.bfloat16, out.shape)
    matrix = Matrix(codes, None, result, calls.dense(scales, torch.bfloat16))
    _product(calls, calls.dense(x, torch.bfloat16), matrix, bits=4, levels=levels, block=block, repacked=True)
    if result is not out:
        calls.map("copy", result, out=out)


def _second_number(table: View) -> float:
    """Of a tensor that the model holds."""
    require(not table.buffer.is_own and table.buffer.storage and table.strides == (1,))
    numbers = torch.empty(0, dtype=table.dtype, device="cpu").set_(table.buffer.storage())  # type: ignore[misc, arg-type]
    return float(numbers[table.offset // table.dtype.itemsize + 1])


@cache
def _levels(kind: str) -> tuple[float, ...]:
    from bitsandbytes.functional import get_4bit_type

    return tuple(get_4bit_type(kind, device="cpu").tolist())


OPERATORS: dict[str, Any] = {
    "quanto::qbytes_mm": _eight_bits,
    "bitsandbytes::gemm_4bit": _four_bits,
    "bitsandbytes::gemv_4bit": _repacked,
}
