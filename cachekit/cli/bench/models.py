"""Loads the model of a benchmark or builds it with random weights, and describes what it runs on."""

import copy
import platform
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

from cachekit.cli.bench.options import Setup
from cachekit.cli.bench.shapes import SHAPES
from cachekit.cli.loading import check_decoder_only, explained, load_config, load_model, usable_device
from cachekit.cli.options import Loading, ModelSource
from cachekit.errors import CacheError
from cachekit.formatting import format_bytes
from cachekit.kernels.compiler import processor


def load(setup: Setup) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    if setup.window is not None and setup.weight_bits:
        raise CacheError("--window builds the model anew, so it cannot go with --weight-bits.")
    torch.set_num_threads(setup.threads)
    options = {"attn_implementation": str(setup.attention)} if setup.attention else {}
    model, tokenizer = random_model(setup, **options) if setup.random_weights else load_model(setup, False, **options)
    if setup.window is not None:
        model = _with_window(model, setup.window)
    # Plain greedy decoding that never stops early, so that every contender does the same work.
    model.generation_config = transformers.GenerationConfig(pad_token_id=tokenizer.pad_token_id or 0)
    return model, tokenizer


def describe(setup: Setup, model: Any) -> dict[str, Any]:
    return {
        "model": setup.name,
        **({"weight_bits": setup.weight_bits} if setup.weight_bits else {}),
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


@dataclass(frozen=True)
class ByteTokenizer:
    """One token for each byte of the text, which is as good as any to random weights."""

    vocabulary: int
    pad_token_id: int = 0

    def __call__(self, text: str) -> dict[str, list[int]]:
        return {"input_ids": [byte % self.vocabulary for byte in text.encode(errors="surrogateescape")]}

    def __len__(self) -> int:
        return self.vocabulary


def random_model(source: Loading, **options: Any) -> tuple[Any, ByteTokenizer]:
    """The weights are made on the device, in their final type, and are the same in every run."""
    device, config = usable_device(source.device), random_config(source)
    check_decoder_only(source, config)
    if getattr(config, "quantization_config", None):
        warnings.warn(f"{source.name} describes quantized weights. The random ones are not.", stacklevel=1)
        del config.quantization_config
    dtype = (config.dtype or torch.float32) if source.dtype == "auto" else getattr(torch, source.dtype)
    options |= {"dtype": dtype, "trust_remote_code": source.trust_remote_code}

    def build(where: torch.device) -> Any:
        with explained(source), where:
            return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), **options).eval()

    _check_room(source, build(torch.device("meta")), device)
    torch.manual_seed(0)
    model = build(device)
    return model, ByteTokenizer(model.get_input_embeddings().weight.shape[0])


def random_config(source: ModelSource) -> Any:
    if source.weight_bits:
        raise CacheError("--weight-bits quantizes a checkpoint as it loads, so it cannot go with --random-weights.")
    if source.revision is not None:
        raise CacheError("--revision picks a version on the hub, and --random-weights downloads nothing.")
    if source.name and Path(source.name).expanduser().exists():
        return load_config(source)
    if (shape := SHAPES.get(source.name.lower())) is None:
        raise CacheError(
            f"Cannot load {source.name!r}: no such file or folder. --random-weights downloads nothing, "
            f"so give a config.json, its folder, or one of these shapes: {', '.join(SHAPES)}."
        )
    return transformers.AutoConfig.for_model(**copy.deepcopy(shape))


def _check_room(source: ModelSource, outline: Any, device: torch.device) -> None:
    """On a CPU, the system would kill the process without a word."""
    needed = sum(weight.nbytes for weight in outline.parameters())
    if device.type not in ("cpu", "cuda"):
        return
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    if needed > free:
        raise CacheError(
            f"The weights of {source.name} take {format_bytes(needed)}, and {device} has {format_bytes(free)} free. "
            "Try a smaller --dtype, another --device, or fewer layers."
        )
