"""Picks the attention that serves a call best."""

from dataclasses import replace

import torch

from cachekit.attention.compressed import attend_compressed
from cachekit.attention.cpu import attend_on_cpu
from cachekit.attention.cuda import attend_on_cuda
from cachekit.attention.exact import attend_exact
from cachekit.attention.scoring import Scoring
from cachekit.errors import CacheError, NotDirect
from cachekit.memory.span import Span
from cachekit.memory.transfer import TRITON_DEVICES
from cachekit.model.storage import require_storage


def attend(
    query: torch.Tensor, span: Span, scoring: Scoring, with_weights: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """query `[batch, heads, new, width]` -> output `[batch, new, heads, value width]`, and the weights if asked for."""
    require_storage(query, scoring.mask, scoring.bias, scoring.sinks, *span.unstored or ())
    if (home := span.columns.layout.device) != query.device:  # offloaded: a query is far less to move than its keys
        output, weights = attend(query.to(home), span, scoring.to(home), with_weights)
        return output.to(query.device), None if weights is None else weights.to(query.device)
    if span.columns.is_direct and not (scoring.causal and scoring.bias is None):
        raise NotDirect("its attention needs a mask or a bias")
    if span.in_pages and not with_weights:
        kernel = attend_on_cuda if home.type in TRITON_DEVICES else attend_on_cpu
        if (found := kernel(query, span, scoring)) is not None:
            return found, None
    if span.columns.has_survivors and not with_weights:
        return attend_compressed(query, span, scoring), None
    keys, values = span.ordered()
    if scoring.causal:
        scoring = replace(scoring, mask=span.columns.causal_mask(query.shape[2]), causal=False)
    if scoring.mask is None and span.columns.exact.entries is None:
        raise CacheError("its attention has no mask to hide a graph's empty columns")
    return attend_exact(query, keys, values, scoring, with_weights)
