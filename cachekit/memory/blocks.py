"""Blocks of tokens to their packed bytes and back."""

from collections.abc import Sequence

import torch

from cachekit.backends.native import ROUNDS, Native
from cachekit.kernels import compiler
from cachekit.kernels.interface import DTYPES, PACK_ARGUMENTS, Blocks, PackVariant
from cachekit.memory.codes import decode, encode, rotate
from cachekit.memory.cuda_blocks import pack_on_cuda
from cachekit.memory.pages import Layout, Page
from cachekit.memory.transfer import is_plain
from cachekit.model.storage import require_storage
from cachekit.plan.paging import Paging

_PIECE = 1 << 22  # bytes of exact pages that torch packs in one call on a CPU, which bounds the float32 copies
_ACCELERATOR_PIECE = 1 << 26
_WIDEST = 512


def pack(keys: torch.Tensor, values: torch.Tensor, counted: torch.Tensor | None, paging: Paging) -> torch.Tensor:
    """`[blocks, heads, block, width]` -> uint8 `[blocks, layer bytes]`.

    A token that is not `counted`, by `[blocks, block]`, widens no range and is not kept. None counts them all.
    """
    require_storage(keys, values, counted)
    if (data := pack_on_cuda((keys, values), counted, paging, _with_torch, unpack)) is not None:
        return data
    if is_plain(keys) and is_plain(values) and (kernel := _kernel(paging)):
        data = keys.new_empty(len(keys), paging.shapes["blocks"].layer_bytes, dtype=torch.uint8)
        _with_llvm(kernel, keys, values, counted, paging, data)
        return data
    return _with_torch(keys, values, counted, paging)


def pack_pages(
    pages: Sequence[Sequence[Page]], counted: Sequence[list[bool]], blocks: Sequence[Page], layout: Layout
) -> None:
    """Fill each of `blocks` from some exact `pages`, in all layers at once."""
    paging, device, layers = layout.paging, layout.device, layout.layers
    if device.type == "cpu" and (kernel := _kernel(paging)):
        for some, own, block in zip(pages, counted, blocks, strict=True):
            keys, values = (torch.cat([page.field(name) for page in some], 2) for name in ("keys", "values"))
            _with_llvm(kernel, keys, values, torch.tensor(own, device="cpu").expand(layers, -1), paging, block.data)
        return
    fields, nbytes = paging.shapes["exact"].fields, len(pages[0]) * pages[0][0].data.nbytes
    step = max((_PIECE if device.type == "cpu" else _ACCELERATOR_PIECE) // nbytes, 1)
    for part in (slice(start, start + step) for start in range(0, len(pages), step)):
        data = torch.stack([page.data for own in pages[part] for page in own]).unflatten(0, (-1, len(pages[0])))
        masks = None
        if not all(map(all, counted[part])):
            masks = torch.tensor(counted[part], device="cpu").to(device, non_blocking=True)
            masks = masks[:, None].expand(-1, layers, -1).flatten(0, 1)
        keys, values = (fields[n].within(data).movedim(1, 3).flatten(3, 4).flatten(0, 1) for n in ("keys", "values"))
        torch._foreach_copy_([block.data for block in blocks[part]], pack(keys, values, masks, paging).split(layers))


def _kernel(paging: Paging) -> compiler.Kernel | None:
    keys, values, packing = paging.keys, paging.values, paging.packing
    assert packing is not None
    if not (
        type(packing.quantizer) is Native
        and (keys.number, keys.dtype) == (values.number, values.dtype)
        and keys.dtype in DTYPES
        and max(keys.width, values.width) <= _WIDEST
    ):
        return None
    blocks = Blocks(packing.block, packing.channels(values.width), packing.key_bits, packing.value_bits, 0)
    rounds = ROUNDS[packing.key_bits], ROUNDS[packing.value_bits]
    return compiler.kernel_for(PackVariant(DTYPES[keys.dtype], keys.width, values.width, blocks, *rounds))


def _with_llvm(
    kernel: compiler.Kernel,
    keys: torch.Tensor,
    values: torch.Tensor,
    counted: torch.Tensor | None,
    paging: Paging,
    data: torch.Tensor,
) -> None:
    shape, team, sides = paging.shapes["blocks"], compiler.thread_team(), []
    if counted is None:
        counted = torch.ones(shape.tokens, dtype=torch.bool, device="cpu").expand(len(data), -1)
    # The kernel reads raw memory.
    assert (counted.shape, counted.stride(1), counted.dtype) == ((len(data), shape.tokens), 1, torch.bool)
    for dense, heads in ((keys, paging.keys), (values, paging.values)):
        assert (dense.shape, dense.dtype) == ((len(data), heads.number, shape.tokens, heads.width), heads.dtype)
        sides += [dense.data_ptr(), *(stride * dense.itemsize for stride in dense.stride()[:3])]
    data.zero_()  # for the gaps between fields
    sizes = team, torch.get_num_threads() if team else 1, len(data), paging.keys.number
    places = counted.data_ptr(), counted.stride(0), data.data_ptr(), data.stride(0), *sides
    arguments = PACK_ARGUMENTS.pack(0, *sizes, *places, *(field.offset for field in shape.fields.values()))
    compiler.launch(kernel, arguments, counted, data, keys, values)


def _with_torch(keys: torch.Tensor, values: torch.Tensor, counted: torch.Tensor | None, paging: Paging) -> torch.Tensor:
    packing, shape, found = paging.packing, paging.shapes["blocks"], {}
    assert packing is not None
    counted = None if counted is None else counted[:, None, :, None]
    lines = keys.detach().float()
    if counted is not None:
        mean = (lines.where(counted, 0) / counted.sum(2, keepdim=True).clamp(min=1)).sum(2, keepdim=True)
        lines = lines.where(counted, mean)
    found["key_codes"], found["key_ranges"] = encode(lines.mT, packing.key_bits, packing.quantizer, keys.dtype)
    lines = values.detach().float()
    lines = lines if counted is None else lines.where(counted, 0)
    lines = rotate(lines.unflatten(3, (-1, packing.channels(values.shape[3]))).transpose(2, 3))
    dtype = shape.fields["value_ranges"].dtype
    found["value_codes"], found["value_ranges"] = encode(lines, packing.value_bits, packing.quantizer, dtype)
    return joined(found, paging)


def joined(fields: dict[str, torch.Tensor], paging: Paging) -> torch.Tensor:
    """Each field's `[blocks, heads, ...]` -> uint8 `[blocks, layer bytes]`."""
    shape, codes = paging.shapes["blocks"], fields["key_codes"]
    data = codes.new_zeros(len(codes), shape.layer_bytes)
    for name, field in shape.fields.items():
        field.within(data).copy_(fields[name])
    return data


def unpack(data: torch.Tensor, paging: Paging) -> tuple[torch.Tensor, torch.Tensor]:
    """uint8 `[batch, blocks, layer bytes]` -> keys and values `[batch, heads, tokens, width]`, in float32."""
    packing = paging.packing
    assert packing is not None
    held = {name: field.within(data).transpose(1, 2) for name, field in paging.shapes["blocks"].fields.items()}
    keys = decode(held["key_codes"], held["key_ranges"], packing.key_bits, packing.block, packing.floating)
    channels = packing.channels(paging.values.width)
    values = decode(held["value_codes"], held["value_ranges"], packing.value_bits, channels, packing.floating)
    keys, values = keys.mT.flatten(2, 3), rotate(values).transpose(3, 4).flatten(4).flatten(2, 3)
    for tensor, heads in ((keys, paging.keys), (values, paging.values)):
        if heads.dtype.itemsize < 4:
            tensor.clamp_(torch.finfo(heads.dtype).min, torch.finfo(heads.dtype).max)
    return keys, values
