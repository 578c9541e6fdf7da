"""Picks the attention that serves a call best."""

from dataclasses import replace

import torch

from cachekit.attention.cpu import attend_on_cpu
from cachekit.attention.cuda import DEVICES, Span, attend_on_cuda
from cachekit.attention.exact import attend_exact
from cachekit.attention.scoring import Scoring
from cachekit.storage.packed import PackedSpan
from cachekit.storage.pinned import PinnedSpan
from cachekit.storage.plain import PlainSpan


def attend(
    query: torch.Tensor, span: Span, scoring: Scoring, with_weights: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if (home := span.keys.device) != query.device:  # offloaded: a query is far less to move than its keys
        output, weights = attend(query.to(home), span, scoring.to(home), with_weights)
        return output.to(query.device), None if weights is None else weights.to(query.device)
    if isinstance(span, PackedSpan) and span.plain is not None:
        span = span.plain
    if not with_weights:
        if home.type in DEVICES and (found := attend_on_cuda(query, span, scoring)) is not None:
            return found, None
        if not isinstance(span, PinnedSpan) and (found := attend_on_cpu(query, span, scoring)) is not None:
            return found, None
    if isinstance(span, PinnedSpan):
        scoring = replace(scoring, mask=span.visible()[None, None, None]) if scoring.mask is None else scoring
        span = PlainSpan(*span.ordered(), 0, span.count)
    return attend_exact(query, span if isinstance(span, PlainSpan) else span.unpacked(), scoring, with_weights)
