"""Quantized weights: how `--weight-bits` loads them, and how many bytes a checkpoint's take."""

import fnmatch
import os
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from transformers.quantizers.base import get_keys_to_not_convert
from transformers.quantizers.quantizers_utils import should_convert_module

from cachekit.cli.options import ModelSource
from cachekit.errors import CacheError

_NF4_BLOCK = 64  # weights that share a scale


def require(purpose: str, library: str) -> None:
    """transformers needs accelerate with each of them."""
    try:
        import_module("accelerate")
        import_module(library)
    except ImportError as error:
        package = library.replace(".", "-")
        raise CacheError(f"{purpose} needs more libraries. Run: pip install accelerate {package}") from error


def check_can_quantize(source: ModelSource, config: Any) -> None:
    if source.weight_bits and (source.gguf or getattr(config, "quantization_config", None)):
        cause = (
            "transformers cannot quantize a .gguf file again" if source.gguf else "Its weights are quantized already"
        )
        raise CacheError(f"Cannot use --weight-bits on {source.name}. {cause}. Drop the option.")


def quantizing(source: ModelSource, config: Any, device: torch.device) -> dict[str, Any]:
    """Options of `from_pretrained`. Of the libraries that it supports, these two had the best speed, size and error."""
    check_can_quantize(source, config)
    if source.weight_bits is None:
        return {}
    require(f"--weight-bits {source.weight_bits}", "optimum.quanto" if source.weight_bits == 8 else "bitsandbytes")
    if source.weight_bits == 8:
        chosen = transformers.QuantoConfig("int8")
    else:
        dtype = (config.dtype or "float32") if source.dtype == "auto" else source.dtype
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
        chosen = transformers.BitsAndBytesConfig(load_in_4bit=True, **nf4)
    # With a `device_map`, transformers would also fetch kernels from the hub, which fails offline.
    return {"quantization_config": chosen, "device_map": device, "use_kernels": False}


def check_was_quantized(source: ModelSource, is_any: bool) -> None:
    if source.weight_bits and not is_any:
        other = " or try 4" * (source.weight_bits == 8)
        raise CacheError(
            f"--weight-bits {source.weight_bits} finds no layer of {source.name} that it can quantize. Drop it{other}."
        )


def weights_bytes(source: ModelSource, outline: Any) -> int:
    """Once they are loaded. `outline` is the model, with no data and not quantized."""
    buffers = sum(tensor.nbytes for tensor in outline.buffers())
    if getattr(outline.config, "quantization_config", None) and not source.gguf:
        if size := _checkpoint_bytes(source):
            return size + buffers
        message = "Without their files, the weights are counted as if they were not quantized, so more will fit."
        warnings.warn(message, stacklevel=1)
    sizes = {id(weight): weight.nbytes for weight in outline.parameters()}
    quantized = _quantized_bytes(outline, source.weight_bits) if source.weight_bits else {}
    check_was_quantized(source, bool(quantized))
    return sum((sizes | quantized).values()) + buffers


def _quantized_bytes(outline: Any, bits: int) -> dict[int, int]:
    """Of each weight that `quantizing` reaches, by its id."""
    kinds, sizes = (torch.nn.Linear, transformers.Conv1D) if bits == 4 else (torch.nn.Linear,), {}
    kept = [*get_keys_to_not_convert(outline), *(outline._keep_in_fp32_modules or ())]
    for name, module in outline.named_modules():
        if type(module) in kinds and should_convert_module(name, kept):
            count = module.weight.numel()
            scales = module.weight[:, 0].nbytes if bits == 8 else 4 * -(-count // _NF4_BLOCK)
            sizes[id(module.weight)] = count * bits // 8 + scales
    return sizes


def _checkpoint_bytes(source: ModelSource) -> int:
    """Each quantizer lays its weights out in its own way, so only the files tell."""
    if (path := Path(source.name).expanduser()).exists():
        folder = path if path.is_dir() else path.parent
        return sum((folder / name).stat().st_size for name in _weight_files(os.listdir(folder)))
    names = _weight_files(huggingface_hub.list_repo_files(source.name, revision=source.revision))
    urls = (huggingface_hub.hf_hub_url(source.name, name, revision=source.revision) for name in names)
    return sum(huggingface_hub.get_hf_file_metadata(url).size or 0 for url in urls)


def _weight_files(names: list[str]) -> list[str]:
    """A repository may hold its weights in several forms. This is transformers' order."""
    names = [name for name in names if "/" not in name]  # the hub also lists subfolders
    forms = (fnmatch.filter(names, form) for form in ("model*.safetensors", "pytorch_model*.bin"))
    return next(filter(None, forms), [])
