"""Picks the attention that serves a call best."""

import torch

from cachekit.attention.cpu import attend_on_cpu
from cachekit.attention.exact import attend_exact
from cachekit.attention.scoring import Scoring
from cachekit.storage.packed import PackedSpan
from cachekit.storage.plain import PlainSpan


def attend(
    query: torch.Tensor, span: PlainSpan | PackedSpan, scoring: Scoring, with_weights: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if isinstance(span, PackedSpan) and span.plain is not None:
        span = span.plain
    if not with_weights and (output := attend_on_cpu(query, span, scoring)) is not None:
        return output, None
    return attend_exact(query, span if isinstance(span, PlainSpan) else span.unpacked(), scoring, with_weights)
