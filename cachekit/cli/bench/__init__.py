"""`cachekit bench`."""

import json
import platform
from typing import Any

import torch
import transformers

from cachekit.cli.bench import beams, calls, cold, lookup, prefill, quality, requests, reuse, score, speed
from cachekit.cli.bench.workload import Workload
from cachekit.cli.loading import load_model
from cachekit.cli.random_weights import random_model
from cachekit.cli.settings import ModelSource
from cachekit.errors import CacheError
from cachekit.kernels.compiler import processor

__all__ = ["Workload", "render", "run"]

_MODES: dict[str, Any] = {
    "speed": speed,
    "reuse": reuse,
    "quality": quality,
    "beams": beams,
    "prefill": prefill,
    "lookup": lookup,
    "calls": calls,
    "requests": requests,
    "score": score,
}


def run(source: ModelSource, workload: Workload, mode: str, window: int | None, as_json: bool) -> None:
    report = cold.measure(source, workload, window) if mode == "cold" else _measure(source, workload, mode, window)
    print(json.dumps(report) if as_json else render(report))


def render(report: dict[str, Any]) -> str:
    setup = ", ".join(f"{name} {value}" for name, value in report["setup"].items())
    return f"{setup}\n{_MODES[report['mode']].render(report)}"


def _measure(source: ModelSource, workload: Workload, mode: str, window: int | None) -> dict[str, Any]:
    torch.set_num_threads(workload.threads)
    model, tokenizer = random_model(source) if source.random_weights else load_model(source)
    if window is not None:
        model = _with_window(model, window)
    # Plain greedy decoding that never stops early, so that every contender does the same work.
    model.generation_config = transformers.GenerationConfig(pad_token_id=tokenizer.pad_token_id or 0)
    setup: dict[str, Any] = {
        "model": source.name,
        **({"random_weights": model.num_parameters()} if source.random_weights else {}),
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": str(model.device),
        **({"gpu": torch.cuda.get_device_name(model.device)} if model.device.type == "cuda" else {}),
        "threads": workload.threads,
        "attention": model.config._attn_implementation,
        **({"window": window} if window else {}),
        "processor": processor() or platform.machine(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    with torch.no_grad():
        return {"setup": setup, "mode": mode, **_MODES[mode].measure(model, tokenizer, workload)}


def _with_window(model: Any, window: int) -> Any:
    """Mistral is Llama with a window, so the same weights serve."""
    if model.config.model_type not in ("llama", "mistral"):
        raise CacheError(f"--window runs Llama or Mistral weights as Mistral, and this is {model.config.model_type}.")
    config = transformers.MistralConfig(**{**model.config.to_dict(), "model_type": "mistral", "sliding_window": window})
    options = {"dtype": model.dtype, "attn_implementation": model.config._attn_implementation}
    with model.device:
        windowed = transformers.AutoModelForCausalLM.from_config(config, **options)
    windowed.load_state_dict(model.state_dict())
    return windowed.eval()
