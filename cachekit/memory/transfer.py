"""Copies between an ordinary tensor and pages, in one launch however many rows and pages there are."""

from functools import partial
from typing import Any

import torch

from cachekit.errors import CacheError
from cachekit.kernels import compiler
from cachekit.kernels.interface import SIDE_FIELDS, TRANSFER_ARGUMENTS, Direction, TransferVariant
from cachekit.kernels.verdicts import checked
from cachekit.memory.pages import Entry, Page, PageRun, Table
from cachekit.model.storage import require_storage
from cachekit.plan.paging import Field, PageShape

TRITON_DEVICES = {"cuda"}
_BYTES_A_THREAD = 1 << 18
_VARIANT = TransferVariant()


def transfer(dense: torch.Tensor, table: Table, name: str, member: int, direction: Direction) -> None:
    """`dense` is `[rows, heads, columns, width]`. The pages' side is the field `name` of that `member` of a group."""
    if 0 in dense.shape or not (table.pages or direction == Direction.READ_OR_ZERO):
        return
    require_storage(dense)
    if dense.stride(3) != 1:
        dense = dense.contiguous()  # only what is written from comes in other strides
    if type(dense) is torch.Tensor and table.device_type in TRITON_DEVICES:
        launch = partial(_with_triton, dense, table, name, member, direction)
        if checked("copy", dense.device, dense.dtype, partial(_check, dense.device, dense.dtype), launch):
            return None
    elif type(dense) is torch.Tensor and dense.is_cpu and (kernel := compiler.kernel_for(_VARIANT)):
        return _with_llvm(kernel, {name: dense}, table, member, direction)
    return _with_torch(dense, table, name, member, direction)


def store(keys: torch.Tensor, values: torch.Tensor, table: Table, member: int) -> None:
    """Write one layer's new tokens, `[rows, heads, new, width]`."""
    plain = table.device_type not in TRITON_DEVICES and is_plain(keys) and is_plain(values)
    if plain and keys.shape[::2] == values.shape[::2] and (kernel := compiler.kernel_for(_VARIANT)):
        require_storage(keys, values)
        return _with_llvm(kernel, {"keys": keys, "values": values}, table, member, Direction.WRITE)
    transfer(keys, table, "keys", member, Direction.WRITE)
    transfer(values, table, "values", member, Direction.WRITE)


def is_plain(dense: torch.Tensor) -> bool:
    """Whether a CPU kernel can read its lines where they lie."""
    return type(dense) is torch.Tensor and dense.is_cpu and dense.stride(3) == 1


def _with_llvm(kernel: Any, sides: dict[str, torch.Tensor], table: Table, member: int, direction: Direction) -> None:
    described: list[int] = []
    nbytes, shape = 0, table.shape
    for name, dense in sides.items():
        (rows, heads, columns, width), size = dense.shape, dense.itemsize
        row_stride, head_stride, token_stride, _ = dense.stride()
        with torch._C.DisableTorchFunction():  # a recording allows nobody else an address
            address = dense.data_ptr()
        described += heads, width * size, address, row_stride * size, head_stride * size, token_stride * size
        described.append(member * shape.layer_bytes + shape.fields[name].offset)
        nbytes += rows * heads * columns * width * size
    described += [0] * (2 * len(SIDE_FIELDS) - len(described))
    team, threads = compiler.thread_team(), compiler.threads_for(nbytes // _BYTES_A_THREAD)
    arguments = TRANSFER_ARGUMENTS.pack(0, team, threads, direction, rows, columns, *table.place, *described)
    compiler.launch(kernel, arguments, *sides.values())


def _with_triton(dense: torch.Tensor, table: Table, name: str, member: int, direction: Direction) -> bool:
    from cachekit.kernels import triton_transfer

    shape = table.shape
    offset = member * shape.layer_bytes + shape.fields[name].offset
    triton_transfer.launch(dense, table.tensor, offset, shape.tokens, direction)
    return True


def _with_torch(dense: torch.Tensor, table: Table, name: str, member: int, direction: Direction) -> None:
    if table.entries is None:
        raise CacheError("without cachekit's kernels a graph cannot reach the pages")
    if direction != Direction.WRITE and len(dense) > 1:  # each call is a launch, so none is made for each row
        if direction == Direction.READ_OR_ZERO:
            dense.zero_()
        listed = [page for *_, run, first, count in table.entries for page in run.pages[first : first + count]]
        if listed:
            held = torch.cat([page.view(name, member) for page in listed], 1).transpose(0, 1)
            cells = table.cells(dense.shape[2], 0, table.pages)
            dense[cells.rows, :, cells.columns] = held[cells.in_all]
        return
    for row, (low, high, base, run, first, count) in zip(dense, table.entries, strict=True):
        pages, size, high = run.pages[first : first + count], table.shape.tokens, min(high, dense.shape[2])
        if direction == Direction.READ_OR_ZERO:
            row[:, :low], row[:, high:] = 0, 0
        pieces = [page.view(name, member) for page in pages]
        if direction == Direction.WRITE:
            for start, piece in zip(range(base, high, size), pieces, strict=False):
                ours = slice(max(low, start), min(high, start + size))
                piece[:, ours.start - start : ours.stop - start] = row[:, ours]
        elif low < high:
            row[:, low:high] = torch.cat(pieces, 1)[:, low - base : high - base]


def _check(device: torch.device, dtype: torch.dtype) -> None:
    """Raises unless the Triton kernel agrees with torch, both ways."""
    field = Field(16, (3, 8, 48), dtype)
    shape = PageShape(8, {"keys": field}, 16 + field.nbytes)
    given = (torch.arange(2 * 3 * 21 * 48, device=device) % 251).to(dtype).view(2, 21, 3, 48).transpose(1, 2)
    results = []
    for copy in (_with_triton, _with_torch):
        pages = [Page(given.new_zeros((2, shape.layer_bytes), dtype=torch.uint8), shape) for _ in range(6)]
        entries = (
            Entry.of(PageRun(0, 8, tuple(pages[:3])), 3, 24, -3),
            Entry.of(PageRun(0, 8, tuple(pages[3:])), 0, 9, 5),
        )
        copy(given, table := Table(entries, shape, device), "keys", 1, Direction.WRITE)
        copy(found := given.contiguous(), table, "keys", 1, Direction.READ_OR_ZERO)
        results.append([found, *(page.data for page in pages)])
    if not all(map(torch.equal, *results)):
        raise ArithmeticError("it copies wrongly")
