"""Matrices to codes and back. Each line of a matrix has one scale and one zero."""

from functools import lru_cache

import torch
import torch.nn.functional as F

from cachekit.backends import Backend

_DAMPING = 0.05  # the weight of queries in any other direction


def encode(matrix: torch.Tensor, bits: int, backend: Backend, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """float32 `[..., lines, width]` -> uint8 codes `[..., lines, bytes]` and ranges `[..., 2, lines]` in `dtype`.

    With `n` bytes a line, byte `i` holds elements `i`, `i + n`, ... from its low bits up, so that one shift of a
    line's bytes gives a run of neighbours.
    """
    lines = matrix.reshape(-1, matrix.shape[-1])
    largest = torch.finfo(dtype).max if dtype.itemsize < 8 else torch.finfo(torch.float32).max
    ranges = torch.cat(backend.ranges(lines, bits), 1).clamp(-largest, largest).to(dtype)
    scale, zero = ranges.float().split(1, 1)  # as stored, so that the codes make up for their rounding
    steps = (lines - zero).div_(torch.where(scale > 0, scale, torch.inf))
    if floating := backend.floating:
        codes = steps.clamp_(torch.finfo(floating).min, torch.finfo(floating).max).to(floating).view(torch.uint8)
    else:
        codes = _in_bytes(steps.round_().clamp_(0, 2**bits - 1), bits)
    return codes.reshape(*matrix.shape[:-1], codes.shape[1]), ranges.reshape(*matrix.shape[:-1], 2).mT


def encode_for(queries: torch.Tensor, keys: torch.Tensor, ranges: torch.Tensor, bits: int) -> torch.Tensor:
    """Codes for float32 keys `[blocks, width, tokens]` whose errors cancel in products with the likely queries.

    `queries` is their second moment, `[width, width]`. As in GPTQ, later channels make up for each one's error.
    """
    queries = queries.cpu().double()
    queries = queries + (_DAMPING * queries.diagonal().mean() + 1e-30) * torch.eye(len(queries), device="cpu")
    shares = torch.linalg.cholesky(queries.inverse(), upper=True)
    shares = (shares / shares.diagonal()[:, None]).float().to(keys.device)
    keys, levels = keys.clone(), torch.empty_like(keys)
    for channel, (scale, zero) in enumerate(ranges.float().permute(2, 1, 0)[..., None]):
        line = keys[:, channel] - zero
        levels[:, channel] = (line / torch.where(scale > 0, scale, torch.inf)).round_().clamp_(0, 2**bits - 1)
        keys[:, channel + 1 :] -= shares[channel, channel + 1 :, None] * (line - levels[:, channel] * scale)[:, None]
    return _in_bytes(levels, bits)


def _in_bytes(levels: torch.Tensor, bits: int) -> torch.Tensor:
    planes = 8 // bits
    codes, *higher = F.pad(levels.to(torch.uint8), (0, -levels.shape[-1] % planes)).chunk(planes, -1)
    for plane, level in enumerate(higher, 1):
        codes = codes | level << bits * plane
    return codes


def decode(
    codes: torch.Tensor, ranges: torch.Tensor, bits: int, width: int, floating: torch.dtype | None
) -> torch.Tensor:
    if floating:
        steps = codes.view(floating).float()
    else:
        planes = [codes >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
        steps = torch.cat(planes, -1)[..., :width].float()
    scale, zero = ranges.float()[..., None].unbind(-3)
    return steps.mul_(scale).add_(zero)


def rotate(values: torch.Tensor) -> torch.Tensor:
    """A Hadamard rotation of the last axis, which spreads an outlier over the line. It is its own inverse."""
    size = values.shape[-1] & -values.shape[-1]
    with torch.autocast(values.device.type, enabled=False):
        return (values.reshape(-1, size) @ _hadamard(size, values.device)).reshape(values.shape)


@lru_cache
def _hadamard(size: int, device: torch.device) -> torch.Tensor:
    signs = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    return torch.tensor(signs, dtype=torch.float32, device=device) * size**-0.5
