"""`cachekit bench`."""

import json
import platform
from typing import Any

import torch
import transformers

from cachekit.cli.bench import beams, quality, reuse, speed
from cachekit.cli.bench.workload import Workload
from cachekit.cli.loading import load_model
from cachekit.cli.settings import Source
from cachekit.errors import CacheError
from cachekit.kernels.compiler import processor

__all__ = ["Workload", "run"]


def run(source: Source, workload: Workload, mode_name: str, window: int | None, as_json: bool) -> None:
    torch.set_num_threads(workload.threads)
    model, tokenizer = load_model(source)
    if window is not None:
        model = _with_window(model, window)
    # Plain greedy decoding that never stops early, so that every contender does the same work.
    model.generation_config = transformers.GenerationConfig(pad_token_id=tokenizer.pad_token_id or 0)
    setup: dict[str, Any] = {
        "model": source.name,
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": str(model.device),
        "threads": workload.threads,
        "attention": model.config._attn_implementation,
        **({"window": window} if window else {}),
        "processor": processor() or platform.machine(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    mode = {"speed": speed, "reuse": reuse, "quality": quality, "beams": beams}[mode_name]
    with torch.no_grad():
        report = {"setup": setup, **mode.measure(model, tokenizer, workload)}
    if as_json:
        print(json.dumps(report))
    else:
        print(", ".join(f"{name} {value}" for name, value in setup.items()))
        print(mode.render(report))


def _with_window(model: Any, window: int) -> Any:
    """Mistral is Llama with a window, so the same weights serve."""
    if model.config.model_type not in ("llama", "mistral"):
        raise CacheError(f"--window runs Llama or Mistral weights as Mistral, and this is {model.config.model_type}.")
    config = transformers.MistralConfig(**{**model.config.to_dict(), "model_type": "mistral", "sliding_window": window})
    options = {"dtype": model.dtype, "attn_implementation": model.config._attn_implementation}
    windowed = transformers.AutoModelForCausalLM.from_config(config, **options)
    windowed.load_state_dict(model.state_dict())
    return windowed.to(model.device).eval()
