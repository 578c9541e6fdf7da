"""How far each quantized cache's predictions lie from the exact cache's, on a text."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import QuantizedCache

from cachekit.cli.bench.meters import cache_bytes
from cachekit.cli.bench.workload import Workload
from cachekit.errors import CacheError, one_line
from cachekit.formatting import table
from cachekit.hf.factory import prepare_cache

_TOKENS, _STEP, _FEWEST = 1024, 16, 64


def measure(model: Any, tokenizer: Any, workload: Workload) -> dict[str, Any]:
    """The first quarter of the text is prefilled. The rest is fed `_STEP` tokens at a time, and scored."""
    ids = torch.tensor([tokenizer(workload.prompt)["input_ids"][: workload.context or _TOKENS]], device=model.device)
    if ids.shape[1] < _FEWEST:
        raise CacheError(f"The text has {ids.shape[1]} tokens. Give at least {_FEWEST}, and better {_TOKENS}.")
    prefilled = ids.shape[1] // 4

    def predictions(cache: Any) -> torch.Tensor:
        model(ids[:, :prefilled], cache=cache, use_cache=True)
        steps = [model(step, cache=cache, use_cache=True).logits[0] for step in ids[:, prefilled:].split(_STEP, 1)]
        return torch.cat(steps).float().log_softmax(-1)

    def scores(found: torch.Tensor, cache: Any) -> dict[str, float]:
        return {
            "mean_kl": float((exact.exp() * (exact - found)).sum(-1).mean()),
            "top1_agreement": float((found.argmax(-1) == exact.argmax(-1)).float().mean()),
            "perplexity": float(torch.nn.functional.nll_loss(found[:-1], ids[0, prefilled + 1 :]).exp()),
            "bits_per_value": 8 * cache_bytes(cache) / values,
        }

    makers = workload.chosen(_caches(model))
    exact = predictions(cache := prepare_cache(model, cache_implementation="dynamic"))
    if not (values := sum(t.numel() for keys, values, _ in cache for t in (keys, values) if t is not None)):
        raise CacheError("This model has no keys and values to quantize.")
    results: dict[str, Any] = {"exact": scores(exact, cache)}
    for name, make in makers.items():
        try:
            results[name] = scores(predictions(cache := make()), cache)
        except Exception as error:
            results[name] = {"failed": one_line(error)[:200]}
    return {"workload": {"tokens": ids.shape[1], "prefilled": prefilled, "step": _STEP}, "contenders": results}


def _caches(model: Any) -> dict[str, Callable[[], Any]]:
    def ours(**config: Any) -> Callable[[], Any]:
        return partial(prepare_cache, model, cache_implementation="quantized", cache_config=config)

    found = {f"cachekit-{bits}bit": ours(nbits=bits) for bits in (8, 4, 2)}
    found["cachekit-k4v2"] = ours(key_bits=4, value_bits=2)
    for backend in ("quanto", "hqq"):
        for bits in (4, 2):
            found[f"cachekit-{backend}-{bits}bit"] = ours(backend=backend, nbits=bits)
            found[f"stock-{backend}-{bits}bit"] = partial(QuantizedCache, backend, model.config, nbits=bits)
    return {**found, "cachekit-fp8": ours(backend="fp8"), "stock-fp8": partial(QuantizedCache, "fp8", model.config)}


def render(report: dict[str, Any]) -> str:
    rows, failures = [["", "mean KL", "top-1", "perplexity", "bits a value"]], []
    for name, result in report["contenders"].items():
        if "failed" in result:
            rows.append([name, "failed"])
            failures.append(f"{name} failed: {result['failed']}")
        else:
            forms = "{mean_kl:.5f} {top1_agreement:.1%} {perplexity:.3f} {bits_per_value:.2f}"
            rows.append([name, *forms.format(**result).split()])
    title = "{tokens} tokens: {prefilled} prefilled, the rest fed {step} at a time".format(**report["workload"])
    return "\n".join([title, table(rows), *failures])
