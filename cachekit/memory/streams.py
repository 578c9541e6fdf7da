"""An indexer's keys, or compressed keys and values, laid out so that they grow by one column a token.

A stream has one entry for every `pool` real tokens of a row. Entry `j` is final once the row has `(j + 1) * pool`.
It is cut into `pool` slices, and the column that brings the row to `(j + 1) * pool + s` tokens holds slice `s`. So
each column is written once, with its token, and the pages take no more memory than the entries. The newest final
entry is not yet whole in them, and is kept beside them.

`counts` is `[rows, 1 + columns]`: a row's real tokens before the first column, and after each. In a graph it begins
with one negative number for each column that is not yet in use, as transformers' compression masks do.
"""

import torch
import torch.nn.functional as F

from cachekit.memory.group import Group
from cachekit.memory.span import Pair, Span


def pick(tensor: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Of `[rows, count, ...]`, each row's own `places`."""
    return tensor[torch.arange(len(tensor), device=tensor.device)[:, None], places]


def after(last: torch.Tensor | None, entries: torch.Tensor) -> torch.Tensor:
    """`[rows, count, width]` with the entry before them in front."""
    return F.pad(entries, (0, 0, 1, 0)) if last is None else torch.cat([last[:, None], entries], 1)


def to_columns(entries: torch.Tensor, counts: torch.Tensor, pool: int) -> Pair:
    """What pages hold of these columns: a slice, and 1 for a real token. `entries` begin with the last final one."""
    if spare := -entries.shape[2] % pool:
        entries = F.pad(entries, (0, spare))
    slices = pick(entries.unflatten(2, (pool, -1)).flatten(1, 2), counts[:, 1:] - counts[:, :1] // pool * pool)
    return slices[:, None], (counts[:, 1:] - counts[:, :-1]).to(slices.dtype)[:, None, :, None]


def to_entries(slices: torch.Tensor, counts: torch.Tensor, pool: int, width: int) -> torch.Tensor:
    """`[rows, 1 + entries, width]` from `[rows, 1, columns, slice]`. The first and the unfinished hold anything."""
    rows, columns = len(counts), counts.shape[1] - 1
    wanted = torch.arange(((columns + pool - 1) // pool + 1) * pool, device=counts.device).repeat(rows, 1)
    places = torch.searchsorted(counts.contiguous(), wanted) - 1 + counts[:, :1].clamp(max=0)
    return pick(slices[:, 0], places.clamp(0, columns - 1)).unflatten(1, (-1, pool)).flatten(2)[:, :, :width]


def with_newest(entries: torch.Tensor, newest: torch.Tensor, tokens: torch.Tensor, pool: int) -> torch.Tensor:
    """Complete what `to_entries` gave. `newest` begin with the last entry that was final at `tokens`, `[rows, 1]`."""
    places = tokens // pool + torch.arange(newest.shape[1], device=tokens.device)
    return entries.scatter(1, places[:, :, None].expand_as(newest), newest)[:, 1:]


def final_entries(group: Group, number: int, pool: int, last: torch.Tensor | None) -> torch.Tensor:
    """A stream as transformers' layers hold it, with zeros after each row's final entries."""
    slices, real = Span(group.columns(), group.layers.index(number)).ordered()
    counts = F.pad(real[:, 0, :, 0].long().cumsum(1), (1, 0))
    entries = to_entries(slices, counts, pool, slices.shape[3] if last is None else last.shape[1])
    entries = entries[:, 1:] if last is None else with_newest(entries, last[:, None].to(slices), counts[:, -1:], pool)
    unfinished = torch.arange(entries.shape[1], device=counts.device) >= counts[:, -1:] // pool
    return entries.masked_fill(unfinished[:, :, None], 0)
