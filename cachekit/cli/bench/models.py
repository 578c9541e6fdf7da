"""Loads the model of a benchmark, and describes what it runs on."""

import platform
from typing import Any

import torch
import transformers

from cachekit.cli.bench.options import Setup
from cachekit.cli.bench.random_weights import random_model
from cachekit.cli.loading import load_model
from cachekit.errors import CacheError
from cachekit.kernels.compiler import processor


def load(setup: Setup) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    torch.set_num_threads(setup.threads)
    options = {"attn_implementation": str(setup.attention)} if setup.attention else {}
    model, tokenizer = random_model(setup, **options) if setup.random_weights else load_model(setup, **options)
    if setup.window is not None:
        model = _with_window(model, setup.window)
    # Plain greedy decoding that never stops early, so that every contender does the same work.
    model.generation_config = transformers.GenerationConfig(pad_token_id=tokenizer.pad_token_id or 0)
    return model, tokenizer


def describe(setup: Setup, model: Any) -> dict[str, Any]:
    return {
        "model": setup.name,
        **({"random_weights": model.num_parameters()} if setup.random_weights else {}),
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": str(model.device),
        **({"gpu": torch.cuda.get_device_name(model.device)} if model.device.type == "cuda" else {}),
        "threads": setup.threads,
        "attention": model.config._attn_implementation,
        **({"window": setup.window} if setup.window else {}),
        "processor": processor() or platform.machine(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }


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
