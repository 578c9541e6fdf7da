"""How far each quantized cache's predictions lie from the exact cache's, on a text, and what each recalls."""

import statistics
from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from transformers import QuantizedCache

from cachekit.cli.bench import recall
from cachekit.cli.bench.meters import cache_bytes
from cachekit.cli.bench.options import Workload, chosen
from cachekit.cli.bench.recall import forward
from cachekit.cli.bench.report import Cell, Report, failure, results_table
from cachekit.errors import CacheError
from cachekit.hf.factory import prepare_cache

_TOKENS, _FEWEST = 1024, 64
_STEP = 15  # odd, so that the lengths at which bytes are counted fill pages and blocks to every degree
_RECALLS = {"recall": "distinct", "recall_alike": "alike"}  # a report's key for each kind of fact
_COLUMNS: dict[str, Cell] = {
    "mean KL": "{mean_kl:.5f}",
    "top-1": "{top1_agreement:.1%}",
    "perplexity": "{perplexity:.3f}",
    "bits a value": "{bits_per_value:.2f}",
}


@torch.no_grad()
def measure(model: Any, tokenizer: Any, workload: Workload, with_recall: bool) -> Report:
    """The first quarter of the text is prefilled. The rest is fed `_STEP` tokens at a time, and scored."""
    ids = torch.tensor(
        [tokenizer(workload.prompt, verbose=False)["input_ids"][: workload.context or _TOKENS]], device=model.device
    )
    if ids.shape[1] < _FEWEST:
        raise CacheError(f"The text has {ids.shape[1]} tokens. Give at least {_FEWEST}, and better {_TOKENS}.")
    prefilled = ids.shape[1] // 4

    def predictions(cache: Any) -> tuple[torch.Tensor, float]:
        """With the mean bytes a token over the last quarter."""
        forward(model, ids[:, :prefilled], cache, keep=1)
        logits, sizes = [], []
        for step in ids[:, prefilled:].split(_STEP, 1):
            logits.append(forward(model, step, cache))
            sizes.append(cache_bytes(cache) / cache.get_seq_length())
        return torch.cat(logits).float().log_softmax(-1), statistics.mean(sizes[-len(sizes) // 3 :])

    def scores(found: torch.Tensor, token_bytes: float) -> dict[str, float]:
        return {
            "mean_kl": float((exact.exp() * (exact - found)).sum(-1).mean()),
            "top1_agreement": float((found.argmax(-1) == exact.argmax(-1)).float().mean()),
            "perplexity": float(torch.nn.functional.nll_loss(found[:-1], ids[0, prefilled + 1 :]).exp()),
            "bits_per_value": 8 * token_bytes * ids.shape[1] / values,
        }

    makers = _caches(model)
    names = {"exact", *chosen(dict.fromkeys([*makers, *recall.contenders(model, tokenizer, makers)]), workload.only)}
    exact, token_bytes = predictions(cache := prepare_cache(model, cache_implementation="dynamic"))
    if not (values := sum(t.numel() for keys, values, _ in cache for t in (keys, values) if t is not None)):
        raise CacheError("This model has no keys and values to quantize.")
    results: dict[str, Any] = {"exact": scores(exact, token_bytes)}
    for name in filter(names.__contains__, makers):
        try:
            results[name] = scores(*predictions(makers[name]()))
        except Exception as error:
            results[name] = failure(error)
    facts = {"tokens": ids.shape[1], "prefilled": prefilled, "step": _STEP}
    report: Report = {"mode": "quality", "workload": facts, "contenders": results}
    for key, kind in _RECALLS.items() if with_recall else ():
        report[key] = recall_of(model, tokenizer, workload, kind, names)
    return report


@torch.no_grad()
def recall_of(model: Any, tokenizer: Any, workload: Workload, kind: str, names: Container[str]) -> Report:
    fillers = {name: own for name, own in recall.contenders(model, tokenizer, _caches(model)).items() if name in names}
    return recall.measure(model, tokenizer, workload.prompt, kind, workload.context, fillers)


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


def render(report: Report) -> str:
    title = "{tokens} tokens: {prefilled} prefilled, the rest fed {step} at a time".format(**report["workload"])
    text = f"{title}\n{results_table(report['contenders'], _COLUMNS)}"
    return "\n".join([text, *(recall.render(report[key]) for key in _RECALLS if key in report)])
