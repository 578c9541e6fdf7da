"""The table of operators that run as native code. Any other, and any use that a row does not cover, runs in torch.

A row takes the `Calls` to add to, the operator's result, and the operator's own arguments.
"""

import inspect
import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from math import prod
from typing import Any

import torch

from cachekit.attention.cpu import WIDEST, tiles_for
from cachekit.graphs.native import quantized, routers
from cachekit.graphs.native.calls import (
    MOST_STRIDED,
    Call,
    Calls,
    Map,
    Matrix,
    Product,
    Shape,
    Unsupported,
    axis_last,
    is_dense,
    new_view,
    permuted,
    reduced_last,
    require,
)
from cachekit.graphs.recorder import Launch, Operation, Pause, View, aten, constant, views_in
from cachekit.kernels.compiler import kernel_for, thread_team, threads_for
from cachekit.kernels.formulas import ARITHMETIC, COMPARISONS
from cachekit.kernels.interface import ATTENTION_FIELDS, DTYPES, LOOP_DTYPES, STRETCH, AttentionVariant
from cachekit.kernels.products import FEW_ROWS, grouped_arguments, grouped_variant, kernel_pays, linear_variant

ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_MOST_TAPS = 16


def _arithmetic(name: str, arity: int, calls: Calls, out: View, *operands: Any) -> None:
    require(len(operands) == arity)
    calls.map(name, *operands, out=out)


def _comparison(name: str, calls: Calls, out: View, *operands: Any) -> None:
    dtypes = {own.dtype for own in operands if type(own) is View}
    common = dtypes.pop()
    # torch's rules for two dtypes are not repeated here.
    require(not dtypes and all(type(own) in (View, int) or common in DTYPES for own in operands))
    calls.append(Map(name, out, operands, out.shape, common if common in DTYPES else torch.int64))


def _copy(calls: Calls, out: View, source: Any, *args: Any, **options: Any) -> None:
    calls.map("copy", source, out=out)


def _filled(number: float | None, calls: Calls, out: View, *args: Any, **options: Any) -> None:
    """Without a `number` that is the last argument."""
    calls.map("copy", args[-1] if number is None else number, out=out)


def _cat(calls: Calls, out: View, parts: list[View], dim: int = 0) -> None:
    offset = out.offset
    for part in [own for own in parts if 0 not in own.shape]:
        calls.map("copy", part, out=View(out.buffer, offset, out.dtype, part.shape, out.strides))
        offset += part.shape[dim] * out.strides[dim] * out.dtype.itemsize


def _clamp(calls: Calls, out: View, x: View, min: Any = None, max: Any = None) -> None:
    x = x if min is None else calls.map("maximum", x, min, dtype=out.dtype)
    calls.map(*("copy", x) if max is None else ("minimum", x, max), out=out)


def _pow(calls: Calls, out: View, x: View, exponent: Any) -> None:
    require(type(x) is View and exponent in (2, 3, 0.5, -0.5))
    if exponent in (0.5, -0.5):
        calls.map("sqrt" if exponent > 0 else "rsqrt", x, out=out)
    else:
        calls.map("mul", x if exponent == 2 else calls.map("mul", x, x, dtype=out.dtype), x, out=out)


def _bitwise_not(calls: Calls, out: View, x: View) -> None:
    calls.map("bitwise_xor", x, 1 if x.dtype is torch.bool else -1, out=out)


def _masked_fill(calls: Calls, out: View, x: View, mask: View, value: Any) -> None:
    calls.map("where", mask, value, x, out=out)


def _gelu(calls: Calls, out: View, x: View, approximate: str = "none") -> None:
    calls.map("gelu" if approximate == "none" else "gelu_tanh", x, out=out)


def _softplus(calls: Calls, out: View, x: View, beta: float = 1, threshold: float = 20) -> None:
    calls.map("copy", calls.map("softplus", x, beta, threshold), out=out)


def _reduction(name: str, calls: Calls, out: View, x: View, dim: Any = (), keepdim: bool = False) -> None:
    require(len(dim or ()) == 1)
    x = axis_last(x, dim[0])
    out = reduced_last(out, dim[0], keepdim)
    calls.map("copy", calls.mean(x) if name == "mean" else calls.reduce(name, x), out=out)


def _softmax(calls: Calls, out: View, x: View, dim: int, half_to_float: bool) -> None:
    x = axis_last(x, dim)
    weights = calls.map("exp", calls.map("sub", x, calls.reduce("amax", x)))
    calls.map("copy", calls.map("div", weights, calls.reduce("sum", weights)), out=axis_last(out, dim))


def _layer_norm(calls: Calls, outs: list[View], x: View, shape: Shape, weight: Any, bias: Any, eps: float) -> None:
    require(len(shape) == 1)
    centred = calls.map("sub", x, mean := calls.mean(x))
    scale = calls.map("rsqrt", calls.map("add", calls.mean(calls.map("mul", centred, centred)), eps))
    y = calls.map("mul", centred, scale)
    y = y if weight is None else calls.map("mul", y, weight)
    for out, own in zip(outs, (y if bias is None else calls.map("add", y, bias), mean, scale), strict=True):
        calls.map("copy", own, out=out)


def _index(calls: Calls, out: View, x: View, indices: list[View], wraps: bool = True) -> None:
    """For whole numbers along the first axes."""
    require(all(own and own.dtype.itemsize > 1 for own in indices) and prod(out.shape) <= 8 * MOST_STRIDED)
    count, offset = len(indices), None
    for index, size, stride in zip(indices, x.shape, x.strides, strict=False):
        checked = calls.map("index", index, -size * wraps, size, dtype=torch.int64)
        own = calls.map("mul", checked, stride * x.dtype.itemsize, dtype=torch.int64)
        offset = own if offset is None else calls.map("add", offset, own, dtype=torch.int64)
    assert offset is not None
    rest = len(x.shape) - count
    offset = View(*offset[:3], (*offset.shape, *[1] * rest), (*offset.strides, *[0] * rest))
    calls.append(Map("take", out, [View(*x[:3], x.shape[count:], x.strides[count:]), offset], out.shape, None))


def _embedding(calls: Calls, out: View, table: View, tokens: View, *for_gradients: Any) -> None:
    _index(calls, out, table, [tokens], wraps=False)


def _addmm(calls: Calls, out: View, bias: View | None, x: View, weight: View) -> None:
    (rows, inputs), outputs, transposed = x.shape, out.shape[1], not is_dense(permuted(weight, (1, 0)))
    require(out.dtype in DTYPES and is_dense(out) and (not transposed or is_dense(weight)))
    require(bias is None or (bias.shape == (outputs,) and out.buffer is not bias.buffer))
    require(x.dtype is out.dtype and (rows <= FEW_ROWS or kernel_pays(out.dtype, rows)))
    if (variant := linear_variant(out.dtype, rows, inputs, outputs, transposed)) is None:
        raise Unsupported
    calls.append(Product(variant, calls.dense(x), [Matrix(weight, bias and calls.dense(bias), out)]))


def _mm(calls: Calls, out: View, x: View, weight: View) -> None:
    _addmm(calls, out, None, x, weight)


def _grouped(calls: Calls, out: View, x: View, matrices: View, offs: View) -> None:
    require(len(x.shape) == 2 and len(matrices.shape) == 3 and x.dtype is matrices.dtype is out.dtype)
    if (variant := grouped_variant(x.dtype, x.shape[0], *matrices[3:])) is None:
        raise Unsupported
    output = out if is_dense(out) else new_view(out.dtype, out.shape)
    tensors = [calls.dense(x), matrices, calls.dense(offs, torch.int32), output]
    words = grouped_arguments(tensors, x.shape[0], matrices.shape, matrices.strides[0] * x.dtype.itemsize)
    calls.append(Launch(kernel_for(variant), words, [output]))
    if output is not out:
        calls.map("copy", output, out=out)


def _bmm(calls: Calls, out: View, x: View, matrices: View) -> Any:
    count, rows, _ = x.shape
    if matrices.shape[2] == 1:  # as for Mamba's state
        return calls.map("copy", calls.reduce("sum", calls.map("mul", x, permuted(matrices, (0, 2, 1)))), out=out)
    require(rows <= FEW_ROWS and is_dense(out))
    x, out = (View(*own[:3], (count * rows, own.shape[2]), (own.shape[2], 1)) for own in (calls.dense(x), out))
    return _grouped(
        calls, out, x, matrices, constant(torch.arange(1, count + 1, dtype=torch.int32, device="cpu") * rows)
    )


def _baddbmm(calls: Calls, out: View, added: View, x: View, matrices: View, beta: float = 1, alpha: float = 1) -> None:
    require(beta)  # or even a NaN that is added would not count
    _bmm(calls, products := new_view(out.dtype, out.shape), x, matrices)
    calls.map("copy", calls.map("add", calls.map("mul", added, beta), calls.map("mul", products, alpha)), out=out)


def _convolution(calls: Calls, out: View, x: View, weight: View, bias: View | None, *settings: Any) -> None:
    """Of each channel by itself, along one axis. Its taps run with the channels side by side, which allows vectors."""
    stride, padding, dilation, transposed, _, groups = settings
    require(len(x.shape) == 3 and weight.shape[:2] == (groups, 1) and x.shape[1] == groups and x.dtype in DTYPES)
    require(stride == [1] and not transposed and weight.shape[2] <= _MOST_TAPS)
    padded = new_view(torch.float32, (x.shape[0], x.shape[2] + 2 * padding[0], groups))

    def window(start: int, length: int) -> View:
        return padded._replace(offset=4 * groups * start, shape=(x.shape[0], length, groups))

    if padding[0]:
        calls.map("copy", 0, out=padded)
    calls.map("copy", permuted(x, (0, 2, 1)), out=window(padding[0], x.shape[2]))
    taps, total = calls.map("copy", View(*weight[:3], weight.shape[::-2], weight.strides[::-2])), bias or 0
    for tap in range(weight.shape[2]):
        factors = View(taps.buffer, 4 * groups * tap, taps.dtype, (groups,), (1,))
        total = calls.map("add", calls.map("mul", window(tap * dilation[0], out.shape[2]), factors), total)
    calls.map("copy", total, out=permuted(out, (0, 2, 1)))


def _parts(number: Any) -> tuple[Any, Any]:
    """The real and the imaginary one."""
    if type(number) is not View:
        return number.real, number.imag
    require(number.dtype is torch.complex64)
    real = View(*number[:2], torch.float32, number.shape, tuple(2 * stride for stride in number.strides))
    return real, real._replace(offset=real.offset + 4)


def _complex_mul(calls: Calls, out: View, x: View, y: Any) -> None:
    (a, b), (c, d) = _parts(x), _parts(y)
    ac, bd, ad, bc = (calls.map("mul", *pair) for pair in ((a, c), (b, d), (a, d), (b, c)))
    calls.map("sub", ac, bd, out=_parts(out)[0])
    calls.map("add", ad, bc, out=_parts(out)[1])


def _polar(calls: Calls, out: View, size: View, angle: View) -> None:
    for name, part in zip(("cos", "sin"), _parts(out), strict=True):
        calls.map("mul", calls.map(name, angle), size, out=part)


def _attention(
    calls: Calls, outs: list[View], query: View, keys: View, values: View, attn_mask: Any = None, scale: Any = None
) -> None:
    """As for cross-attention. Each row is one page, which a table has as its distance from the first row."""
    (batch, heads, new, width), (_, kv_heads, count, _), (out, log_sums) = query.shape, keys.shape, outs
    require(new <= FEW_ROWS and width <= WIDEST and keys[2:] == values[2:] and keys.shape[0] == batch)
    require(
        query.dtype in DTYPES and query.strides[3] == 1 and is_dense(View(*keys[:3], *(own[1:] for own in keys[3:])))
    )
    starts = [row * keys.strides[0] * keys.dtype.itemsize for row in range(batch)]
    table = constant(torch.tensor([[0, count, 0, start] for start in starts], device="cpu"))
    tiles, rows = tiles_for(heads // kv_heads * new)
    fields: dict[str, Any] = {
        "team": thread_team(),
        "threads": threads_for(batch * heads * count),
        "stretch": STRETCH,
        "tiles": tiles,
        "batch": batch,
        "kv_heads": kv_heads,
        "sharing": heads // kv_heads,
        "new": new,
        "columns": count,
        "exact": table,
        "exact_row": 4,
        "exact_tokens": count,
        "exact_keys": keys,
        "exact_values": values,
        "output": new_view(out.dtype, (batch, new, heads, width)),
    }
    given = {"query": query}
    if attn_mask is not None:
        require(len(attn_mask.shape) == 4 and attn_mask.shape[3] == count)
        given["mask"] = calls.dense(attn_mask, torch.float32)
    for name, view in given.items():
        fields[name] = view
        for axis, size, stride in zip(("batch", "head", "token"), view.shape, view.strides, strict=False):
            fields[f"{name}_{axis}"] = stride * (size > 1)
    variant = AttentionVariant(
        DTYPES[out.dtype], width, width, rows, attn_mask and "additive", False, False, False, None
    )
    floats = struct.unpack("=q", struct.pack("=2f", width**-0.5 if scale is None else scale, 0))
    calls.append(Launch(kernel_for(variant), [*(fields.get(name, 0) for name in ATTENTION_FIELDS), *floats]))
    calls.map("copy", permuted(fields["output"], (0, 2, 1, 3)), out=out)
    calls.map("copy", float("nan"), out=log_sums)  # only a gradient needs them


def _nothing(*args: Any, **options: Any) -> None:
    """An empty tensor gets its memory when it is first written."""


Row = Callable[..., None]
OPERATORS: dict[str, Row] = {
    **{name: partial(_arithmetic, name, len(inspect.signature(own).parameters)) for name, own in ARITHMETIC.items()},
    **{name: partial(_comparison, name) for name in COMPARISONS},
    **{name: partial(_reduction, name) for name in ("amax", "mean", "sum")},
    **dict.fromkeys(("clone", "_to_copy"), _copy),
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "new_empty"), _nothing),
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), partial(_filled, 0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), partial(_filled, 1)),
    **dict.fromkeys(("fill", "full", "full_like", "new_full", "scalar_tensor"), partial(_filled, None)),
    **routers.OPERATORS,
    ATTENTION: _attention,
    "_grouped_mm": _grouped,
    "_softmax": _softmax,
    "addmm": _addmm,
    "baddbmm": _baddbmm,
    "bitwise_not": _bitwise_not,
    "bmm": _bmm,
    "cat": _cat,
    "convolution": _convolution,
    "clamp": _clamp,
    "copy": lambda calls, out, target, *rest: _copy(calls, out, *rest),
    "embedding": _embedding,
    "gelu": _gelu,
    "index": _index,
    "masked_fill": _masked_fill,
    "mm": _mm,
    "native_layer_norm": _layer_norm,
    "pow": _pow,
    "softplus": _softplus,
}
COMPLEX: dict[str, Row] = {"mul": _complex_mul, "polar": _polar}  # some models' rotary embeddings


@cache
def _row_for(operator: Any, count: int, names: tuple[str, ...], is_complex: bool) -> Row | None:
    """If it takes `count` arguments and these keywords. A name with a last underscore writes to its first argument."""
    name = operator.overloadpacket.__name__.removesuffix("_")
    row = (COMPLEX if is_complex else OPERATORS).get(name) if operator.namespace == "aten" else None
    row = row or quantized.OPERATORS.get(operator.name())
    try:
        inspect.signature(row).bind(*range(2 + count), **dict.fromkeys(names))  # type: ignore[arg-type]
    except TypeError:
        return None
    return None if "out" in names else row


def lowered(entry: Operation | Launch | Pause) -> Sequence[Call | Pause]:
    """The calls that do what an entry of a recording did."""
    if not isinstance(entry, Operation):
        return [entry]
    if entry.operator is aten.copy_.default and 0 in entry.result.shape:
        return []
    is_complex = type(entry.result) is View and entry.result.dtype is torch.complex64
    if not (row := _row_for(entry.operator, len(entry.args), tuple(entry.kwargs), is_complex)):
        return [entry]
    for view in views_in([entry.args, entry.result, *entry.kwargs.values()]):
        is_left_out = row is _cat and view is not entry.result
        if (0 in view.shape and not is_left_out) or not (view.dtype in LOOP_DTYPES or is_complex):
            return [entry]
    try:
        row(calls := Calls(), entry.result, *entry.args, **entry.kwargs)
    except Unsupported:
        return [entry]
    return calls
