"""What each kernel is compiled for, and the block of arguments that it is called with."""

import struct
from typing import NamedTuple

import torch

DTYPES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
ITEM_SIZES = {name: dtype.itemsize for dtype, name in DTYPES.items()}


class Blocks(NamedTuple):
    tokens: int
    channels: int  # of a value that share a scale
    key_bits: int
    value_bits: int
    floating: bool
    first: int  # tokens kept exact at the start of each row


class AttentionVariant(NamedTuple):
    dtype: str
    key_width: int
    value_width: int
    rows: int  # queries that a task keeps in registers
    mask: str | None  # "bool" or "additive"
    softcap: bool
    sinks: bool
    blocks: Blocks | None


# Each block begins with the counter from which threads take tasks.
# A field named after an axis is a stride, in elements. Columns `start` to `stop` are attended to; those before
# `packed` lie in blocks, the others in slot `column % slots`.
ATTENTION_FIELDS = (
    *"next_task partials team threads output batch kv_heads sharing new tiles stretch stretches start stop".split(),
    *"query query_batch query_head query_token mask mask_batch mask_head mask_token sinks".split(),
    *"slots keys keys_batch keys_head values values_batch values_head".split(),
    *"packed block_slots key_codes key_ranges value_codes value_ranges origins first_keys first_values".split(),
)
ATTENTION_FLOATS = ("scale", "softcap")
ATTENTION_ARGUMENTS = struct.Struct(f"={len(ATTENTION_FIELDS)}q{len(ATTENTION_FLOATS)}f")


class LinearVariant(NamedTuple):
    dtype: str
    rows: int
    bias: bool


LINEAR_STEP = 32  # the number of inputs must be a multiple
LINEAR_FIELDS = tuple("next_task team threads input weight bias output inputs outputs".split())
LINEAR_ARGUMENTS = struct.Struct(f"={len(LINEAR_FIELDS)}q")

Variant = AttentionVariant | LinearVariant
