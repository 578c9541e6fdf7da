"""The least time that a step can take: the bytes that it must read, at the speed at which memory can be read."""

from typing import Any

import torch

from cachekit.cli.bench.meters import seconds_each
from cachekit.plan.planner import plan_cache

_BYTES = 1 << 30  # far more than a processor's caches hold


def bandwidth(device: torch.device) -> float:
    """Bytes a second, by the best of several reductions, as each is bound by arithmetic on some machine."""
    data = torch.ones(_BYTES // 4, device=device)
    readers: list[Any] = [data.sum, data.view(torch.int32).max, lambda: data.dot(data)]
    count = 1 if device.type == "cpu" else 16  # a GPU reads so fast that one launch and wait would count
    return _BYTES / min(seconds_each(read, device, count) for read in readers * 3)


def step_bytes(model: Any, rows: int, length: int, quantized: bool) -> int:
    """Every weight and the cache. Of an embedding table that is not also the output layer, next to nothing is read."""
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    weights = sum(weight.nbytes for weight in model.parameters() if weight is not table or weight is head)
    memory = "quantized" if quantized else "static"
    return weights + plan_cache(model, batch_size=rows, cache_implementation=memory, max_cache_len=length).nbytes
