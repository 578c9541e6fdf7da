"""What the kernel is compiled for, and the block of arguments that it is called with."""

import struct
from typing import NamedTuple


class Blocks(NamedTuple):
    tokens: int
    channels: int  # of a value that share a scale
    key_bits: int
    value_bits: int
    floating: bool
    first: int  # tokens kept exact at the start of each row


class Variant(NamedTuple):
    dtype: str
    key_width: int
    value_width: int
    rows: int  # queries that a task keeps in registers
    mask: str | None  # "bool" or "additive"
    softcap: bool
    sinks: bool
    blocks: Blocks | None


# A field named after an axis is a stride, in elements. Columns `start` to `stop` are attended to; those before
# `packed` lie in blocks, the others in slot `column % slots`.
INT_FIELDS = (
    *"next_task partials parallel threads output batch kv_heads sharing new tiles stretch stretches start stop".split(),
    *"query query_batch query_head query_token mask mask_batch mask_head mask_token sinks".split(),
    *"slots keys keys_batch keys_head values values_batch values_head".split(),
    *"packed block_slots key_codes key_ranges value_codes value_ranges origins first_keys first_values".split(),
)
FLOAT_FIELDS = ("scale", "softcap")
ARGUMENTS = struct.Struct(f"={len(INT_FIELDS)}q{len(FLOAT_FIELDS)}f")
