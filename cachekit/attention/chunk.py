"""A chunk of a prompt against its history, with no mask. A mask makes torch's attention up to twice as slow."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from cachekit.attention.cpu import WIDEST
from cachekit.attention.exact import Weighting, attend_exact
from cachekit.errors import CacheError
from cachekit.kernels import compiler
from cachekit.kernels.compiler import processor
from cachekit.kernels.interface import CHUNK_ARGUMENTS, DTYPES, ChunkVariant
from cachekit.kernels.verdicts import Verdict, warning
from cachekit.model.storage import is_plain, require_storage

aten = torch.ops.aten
Partial = tuple[torch.Tensor, torch.Tensor]  # the output over some keys, and the log of their summed weights
Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, float, int | None], torch.Tensor]
# cuDNN plans each new shape, which takes longer than it saves on any but a few large ones.
_PLANNED_CHUNKS = (8192, 16384)
_CHECKED_QUERIES = 4
_KERNEL_QUERIES, _KERNEL_KEYS = 24, 64  # of a KV head, below which the CPU's kernel gains nothing
_verdict_on = cache(Verdict)


def attend_chunk(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float | None, window: int | None = None
) -> torch.Tensor | None:
    """query `[batch, heads, new, width]`, the last `new` tokens -> `[batch, new, heads, width]`.

    None where no kernel serves it.
    """
    (batch, heads, _, width), (_, kv_heads, count, _) = query.shape, keys.shape
    if (
        query.requires_grad
        or torch.is_autocast_enabled(query.device.type)
        or not query.dtype == keys.dtype == values.dtype
        or not keys.shape == values.shape == (batch, kv_heads, count, width)
        or heads % kv_heads
    ):
        return None
    scale, window = width**-0.5 if scale is None else scale, window if window and count > window else None
    for kernel in _kernels(query, keys, values, window):
        if query.is_cpu:
            return kernel(query, keys, values, scale, window)
        if (output := _checked(kernel, query, keys, values, scale, window)) is not None:
            return output
    return None


def _kernels(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, window: int | None) -> list[Attend]:
    """The best comes first."""
    new, count = query.shape[2], keys.shape[2]
    if query.is_cpu and _kernel_pays(query, keys, values):
        return [_by_kernel]
    if not query.is_cuda:
        return [_on_cpu] if query.is_cpu and window is None and count > new else []
    own = query, keys[:, :, -new:], values[:, :, -new:], None, 0.0, True
    if query.shape[3] % 8 or not cuda.can_use_flash_attention(cuda.SDPAParams(*own, True)):
        return []
    if window is None and new in _PLANNED_CHUNKS and count % new == 0:
        chosen = torch._fused_sdp_choice(*own, enable_gqa=True)
        return [_with_cudnn, _with_flash] if chosen == SDPBackend.CUDNN_ATTENTION.value else [_with_flash]
    return [_with_flash]


def _kernel_pays(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> bool:
    """It was measured on AMD Zen, for which torch's BLAS is not tuned."""
    (_, heads, new, width), (_, kv_heads, count, _) = query.shape, keys.shape
    return (
        processor().startswith("znver")
        and heads // kv_heads * new >= _KERNEL_QUERIES
        and count >= max(new, _KERNEL_KEYS)
        and all(
            is_plain(own) and own.is_cpu and own.stride(3) == 1 and not own.requires_grad
            for own in (query, keys, values)
        )
        and (query.dtype in DTYPES and width % 16 == 0 and width <= WIDEST)
        and bool(compiler.thread_team() or torch.get_num_threads() == 1)
        and compiler.kernel_for(ChunkVariant(DTYPES[query.dtype], width)) is not None
    )


def _by_kernel(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float, window: int | None
) -> torch.Tensor:
    (batch, heads, new, width), (_, kv_heads, count, _) = query.shape, keys.shape
    require_storage(query, keys, values)
    kernel = compiler.kernel_for(ChunkVariant(DTYPES[query.dtype], width))
    assert kernel is not None
    output = query.new_empty(batch, new, heads, width)
    tensors = output.transpose(1, 2), query, keys, values
    threads = compiler.threads_for(batch * heads * new // _KERNEL_QUERIES)
    sizes = compiler.thread_team(), threads, batch, kv_heads, heads // kv_heads, new, count, window or count
    with torch._C.DisableTorchFunction():  # a recording takes a look at an address for a read of the data
        places = [word for own in tensors for word in (own.data_ptr(), *own.stride()[:3])]
    compiler.launch(kernel, CHUNK_ARGUMENTS.pack(0, 0, 0, *sizes, *places, scale), *tensors, outputs=1)
    return output


def _on_cpu(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float, window: int | None
) -> torch.Tensor:
    flash = aten._scaled_dot_product_flash_attention_for_cpu
    (batch, heads, new, width), kv_heads = query.shape, keys.shape[1]
    past = flash(query.reshape(batch, kv_heads, -1, width), keys[:, :, :-new], values[:, :, :-new], scale=scale)
    newest = (tensor[:, :, -new:].repeat_interleave(heads // kv_heads, 1) for tensor in (keys, values))
    return _merged([flash(query.contiguous(), *newest, is_causal=True, scale=scale), past])


def _with_cudnn(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float, window: int | None) -> Any:
    """History is read in pieces as long as the chunk, so two plans serve a prompt of any length."""
    query, pieces = query.contiguous(), list(zip(*(t.split(query.shape[2], 2) for t in (keys, values)), strict=True))
    return _merged(
        [
            aten._scaled_dot_product_cudnn_attention(
                query, *(tensor.contiguous() for tensor in piece), None, True, is_causal=index == 0, scale=scale
            )[:2]
            for index, piece in enumerate(reversed(pieces))
        ]
    )


def _with_flash(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float, window: int | None) -> Any:
    """Its causal flag lines the last query up with the last key."""
    sizes = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    tensors = (tensor.transpose(1, 2) for tensor in (query, keys, values))
    lengths = query.shape[2], keys.shape[2]
    output = aten._flash_attention_forward(*tensors, None, None, *lengths, 0.0, True, False, scale=scale, **sizes)[0]
    return output.contiguous()


def _merged(partials: list[Partial]) -> torch.Tensor:
    (output, logs), *others = partials
    dtype, shape = output.dtype, (*output.shape[:3], 1)
    for other, other_logs in others:
        logs, other_logs = logs.reshape(shape), other_logs.reshape(shape)
        share = (other_logs - logs).sigmoid()
        output = output.to(share.dtype).lerp(other.reshape(output.shape).to(share.dtype), share)
        logs = torch.logaddexp(logs, other_logs)
    return output.transpose(1, 2).to(dtype, memory_format=torch.contiguous_format).contiguous()


def _checked(
    kernel: Attend, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float, window: int | None
) -> torch.Tensor | None:
    """These operators are torch's private ones, so the first result of each kind is compared with the reference."""
    new, count = query.shape[2], keys.shape[2]
    facts = kernel.__name__, query.dtype, query.shape[1], keys.shape[1], query.shape[3], window, count > new
    if (verdict := _verdict_on(query.device, *facts)).skips():
        return None
    with verdict.guard(warning("cachekit prefills with slower attention, as torch's failed: {}")):
        output = kernel(query, keys, values, scale, window)  # it can fail although its check has passed
        if not verdict.passed:
            rows = torch.linspace(0, new - 1, _CHECKED_QUERIES, device=query.device).long()
            distance = (rows + count - new)[:, None] - torch.arange(count, device=query.device)
            weighting = Weighting(scale, ((distance >= 0) & (distance < (window or count)))[None, None])
            expected = attend_exact(query[-1:, :, rows].float(), keys[-1:].float(), values[-1:].float(), weighting)[0]
            if not expected.isfinite().all():
                return None  # it shows nothing about the kernel
            if not (output[-1:, rows] - expected).norm() <= 0.02 * expected.norm():
                raise CacheError("it differs from the reference")
            verdict.keep()
        return output
    return None


def is_causal(mask: torch.Tensor, new: int, count: int) -> bool:
    """Whether a mask that has been built says only that. Reading it would stall any device but a CPU."""
    if not mask.is_cpu or mask.dtype != torch.bool or mask.shape[2:] != (new, count) or count <= new:
        return False
    own = mask[..., count - new :].equal(mask.new_ones(new, new).tril().expand(*mask.shape[:3], new))
    return own and bool(mask[..., : count - new].view(torch.uint8).amin())
