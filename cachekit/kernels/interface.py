"""What each kernel is compiled for, and the block of arguments that it is called with."""

import struct
from enum import IntEnum
from typing import Any, NamedTuple

import torch

DTYPES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
LOOP_DTYPES = DTYPES | {getattr(torch, name): name for name in ("int64", "int32", "int8", "uint8", "bool")}
ITEM_SIZES = {name: dtype.itemsize for dtype, name in LOOP_DTYPES.items()}
MANTISSA_BITS = {None: 0, torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}
TABLE_HEADER = 3  # each row of a table begins with `low`, `high` and `base`; memory/pages.py says what they mean
STRETCH = 512  # columns in a task, at most


def half_exponent_gap(mantissa: int) -> float:
    """What a float8 number's bits, set into a half's, must be multiplied by."""
    return 2.0 ** (16 - 2 ** (6 - mantissa))


class Blocks(NamedTuple):
    tokens: int
    channels: int  # of a value that share a scale
    key_bits: int
    value_bits: int
    mantissa: int  # bits, if codes are float8 numbers, else 0


class AttentionVariant(NamedTuple):
    dtype: str
    key_width: int
    value_width: int
    rows: int  # queries that a task keeps in registers
    mask: str | None  # "bool" or "additive"
    causal: bool
    softcap: bool
    sinks: bool
    blocks: Blocks | None
    survivors: bool = False
    by_token: bool = False  # a task's queries are of one token, whose window is where its columns begin
    latent: bool = False  # see `Weighting`
    sparse: bool = False  # it reads only the exact tokens that its mask shows, which is the same for all heads

    @property
    def output_width(self) -> int:
        return self.key_width if self.latent else self.value_width


# Each block begins with the counter from which threads take tasks.
# A field named after an axis is a stride, in elements. Each table comes with the length of its rows, the tokens in a
# page, the bytes of a layer in a page, and the offset among those of each field.
_FORWARD_FIELDS = (
    *"next_task partials stretches team batch kv_heads sharing new tiles stretch columns window".split(),
    *"exact exact_row exact_tokens exact_layer exact_keys exact_values".split(),
    *"first first_row first_tokens first_layer first_keys first_values".split(),
    *"blocks blocks_row blocks_tokens blocks_layer key_codes key_ranges value_codes value_ranges".split(),
    # The offsets are in a page of one layer and head. Exact pages have only the first two.
    *"survivors survivors_row survivors_tokens survivors_layer".split(),
    *(f"survivors_{number}" for number in range(4)),
)
# `target` is the table of the columns in which `keys` and `values` are to be stored first, or 0.
_LAYER_FIELDS = (
    *"threads member output query query_batch query_head query_token".split(),
    *"mask mask_batch mask_head mask_token sinks".split(),
    *"target target_row keys keys_batch keys_head keys_token values values_batch values_head values_token".split(),
)
ATTENTION_FIELDS = _FORWARD_FIELDS + _LAYER_FIELDS
ATTENTION_FLOATS = ("scale", "softcap")
FORWARD_ARGUMENTS = struct.Struct(f"={len(_FORWARD_FIELDS)}q")  # the same for all layers of a group
LAYER_ARGUMENTS = struct.Struct(f"={len(_LAYER_FIELDS)}q{len(ATTENTION_FLOATS)}f")


class ChunkVariant(NamedTuple):
    dtype: str
    width: int  # a multiple of 16


# The queries are the last `new` of the `columns`. Each tensor comes with its strides, in elements.
CHUNK_FIELDS = (
    *"next_task next_room rooms team threads batch kv_heads sharing new columns window".split(),
    *(name + axis for name in ("output", "query", "keys", "values") for axis in ("", "_batch", "_head", "_token")),
)
CHUNK_ARGUMENTS = struct.Struct(f"={len(CHUNK_FIELDS)}qf4x")  # and the scale, in a word of its own


class LinearVariant(NamedTuple):
    dtype: str
    rows: int  # 0 for any number
    step: int  # inputs that it takes at a time. Their number must be a multiple.
    transposed: bool = False  # the weights are `[inputs, outputs]`
    bits: int = 0  # of each weight, if they are codes: 8 or 4
    levels: tuple[float, ...] = ()  # what 4-bit codes stand for, from -1 to 1
    block: int = 0  # 4-bit codes that share a scale
    repacked: bool = False  # as bitsandbytes orders 4-bit codes where the processor has bfloat16 arithmetic


CODES_STEP = 64  # the `step` of weights that are codes
REPACKED_OUTPUTS = 32  # whose codes lie side by side
JOINED = 4  # matrices that one call can multiply the same input by
LINEAR_FIELDS = tuple("next_thread counters team threads input rows inputs".split())
MATRIX_FIELDS = tuple("weight bias output outputs scales".split())  # for each matrix. A bias and scales may be 0
LINEAR_ARGUMENTS = struct.Struct(f"={len(LINEAR_FIELDS) + JOINED * len(MATRIX_FIELDS)}q")


class GroupedVariant(NamedTuple):
    """Each of a stack of matrices multiplies some of the rows."""

    one_row: LinearVariant


# `ends` has the row after each matrix's last, as 32-bit integers. The matrices lie `spacing` bytes apart.
GROUPED_FIELDS = (*LINEAR_FIELDS, *MATRIX_FIELDS, *"ends matrices spacing busy busy_count".split())
GROUPED_ARGUMENTS = struct.Struct(f"={len(GROUPED_FIELDS)}q")


class LineVariant(NamedTuple):
    """An operator on each line of a dense tensor, in which an element's result depends on the others."""

    name: str
    dtype: str
    output_dtype: str
    refuses_ties: bool = False  # among what it sorts


# The input has `length` numbers in a line, and the output has `count`. `places` are 64-bit integers.
LINE_FIELDS = tuple("lines length count input output places".split())


class RecurrentVariant(NamedTuple):
    is_delta: bool  # a gated delta rule, or else Mamba 2's
    key_width: int
    value_width: int
    decays: int  # for a head: one, or one for each channel of its keys


# All tensors are dense float32, and begin with `[batch, tokens, heads]`, or with `[batch, heads]` for a state.
RECURRENT_FIELDS = (
    *"next_task team threads batch tokens heads key_heads".split(),
    *"output after before queries keys values decays rates".split(),
)
RECURRENT_ARGUMENTS = struct.Struct(f"={len(RECURRENT_FIELDS)}q")


class LoopVariant(NamedTuple):
    """Formulas for each element of some tensors, which share an inner axis and some `outer` ones.

    An instruction is a name, a dtype and its arguments, which are earlier instructions by their place. Those that reach
    memory have a tensor's place as their first argument, and "number" has a number's.
    """

    outer: int
    strides: tuple[int | None, ...]  # of each tensor along the inner axis: 0, 1, or None for any
    instructions: tuple[tuple[Any, ...], ...]


# Then come the outer sizes, each tensor's address and strides in bytes, the inner one first, and the numbers.
LOOP_FIELDS = tuple("next_task failure team threads size".split())


class PlayerVariant(NamedTuple):
    """There is only one, as it calls other kernels."""


PLAYER_FIELDS = ("start", "stop", "bases")
MOST_WORDS = 512  # of arguments, for a kernel that the player calls


class Failure(IntEnum):
    """What a kernel returns in place of 0."""

    NO_MEMORY = 1
    BAD_INDEX = 2
    TIE = 3


class Direction(IntEnum):
    WRITE = 0  # into the pages
    READ = 1
    READ_OR_ZERO = 2  # columns that the table does not list become zeros


class TransferVariant(NamedTuple):
    """There is only one, as it copies bytes."""


# All sizes and strides are in bytes. A line is one head of one token. There are two sides, for keys and for values, and
# the second has no heads where only one tensor is copied.
TRANSFER_FIELDS = tuple("next_task team threads direction rows columns table table_row page_tokens".split())
SIDE_FIELDS = tuple("heads line dense dense_row dense_head dense_token offset".split())
TRANSFER_ARGUMENTS = struct.Struct(f"={len(TRANSFER_FIELDS) + 2 * len(SIDE_FIELDS)}q")


class PackVariant(NamedTuple):
    dtype: str
    key_width: int
    value_width: int
    blocks: Blocks
    key_rounds: int  # of the least-squares fit
    value_rounds: int


# Strides are in bytes. The last four fields are offsets in a block's output.
PACK_FIELDS = (
    *"next_task team threads blocks heads counted counted_block output output_block".split(),
    *"keys keys_block keys_head keys_token values values_block values_head values_token".split(),
    *"key_codes key_ranges value_codes value_ranges".split(),
)
PACK_ARGUMENTS = struct.Struct(f"={len(PACK_FIELDS)}q")

Variant = tuple[Any, ...]  # one of the above
