"""Loads configs and models, and says in one line why it could not."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import huggingface_hub
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES

from cachekit.cli.options import Loading, ModelSource
from cachekit.cli.textfile import read_text
from cachekit.cli.weights import check_was_quantized, quantizing, require
from cachekit.errors import CacheError, check_layers
from cachekit.model.storage import is_weight_only


def load_config(source: ModelSource) -> Any:
    transformers.logging.set_verbosity_error()
    huggingface_hub.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    path = Path(source.name).expanduser()
    if not path.exists() and (
        source.name.startswith((".", "/", "~"))
        or path.suffix == ".json"
        or (source.gguf and source.name.count("/") < 2)
    ):
        raise CacheError(f"Cannot load {source.name}: no such file or folder.")
    if path.exists() and source.revision is not None:
        raise CacheError(f"--revision picks a version on the hub, and {source.name} is on this disk.")
    with explained(source):
        if source.gguf:
            require("A .gguf file", "gguf")
            return _gguf_config(source, *source.gguf)
        if not path.exists():
            _check_sizes(transformers.PreTrainedConfig.get_config_dict(source.name, **_hub(source))[0])
            return transformers.AutoConfig.from_pretrained(source.name, **_hub(source))
        file = path / "config.json" if path.is_dir() else path
        try:
            values = json.loads(read_text(file))
        except json.JSONDecodeError as error:
            raise CacheError(f"{file} is not valid JSON: {error}.") from error
        if not isinstance(values, dict) or "model_type" not in values:
            raise CacheError(f"{file} is not a model's config: it has no model_type.")
        _check_sizes(values)
        if "auto_map" in values:  # its code lies beside it
            return transformers.AutoConfig.from_pretrained(
                file.parent if file.name == "config.json" else file, **_hub(source)
            )
        with TemporaryDirectory() as folder:  # transformers reads plain UTF-8 only
            Path(folder, "config.json").write_text(json.dumps(values))
            return transformers.AutoConfig.from_pretrained(folder)


def _gguf_config(source: ModelSource, home: str, file: str) -> Any:
    """transformers unpacks quantized weights, by default to float32. Half of that holds all that they have."""
    from transformers.integrations.gguf.reader import GgufHeader

    config = transformers.AutoConfig.from_pretrained(**_where(source))
    path = transformers.utils.cached_file(home, file, revision=source.revision)
    config.dtype = GgufHeader.from_file(path).dtype or torch.bfloat16
    return config


def _check_sizes(values: dict[str, Any]) -> None:
    """Before transformers makes a list with an entry for each layer."""
    for name, value in values.items():
        if isinstance(value, dict):
            _check_sizes(value)
        elif name.endswith(("_layers", "n_layer")):
            check_layers(value)


def load_model(source: Loading, may_have_an_encoder: bool = False, **options: Any) -> tuple[Any, Any]:
    """The model, on its device, and its tokenizer. `options` go to `from_pretrained`."""
    device = usable_device(source.device)
    if Path(source.name).is_file() and not source.gguf:
        raise CacheError(f"{source.name} is a file. Pass the folder that holds the model's config and weights.")
    config = load_config(source)
    if not may_have_an_encoder:
        check_decoder_only(source, config)
    elif config.is_encoder_decoder and config.model_type in MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES:
        raise CacheError(f"{source.name} reads speech, and this command only text. Use cachekit.Batcher.")
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    options |= quantizing(source, config, device)
    if source.gguf:  # reading its config again would take seconds
        options |= {"config": config, "dtype": config.dtype if source.dtype == "auto" else source.dtype}
    with explained(source):
        tokenizer = transformers.AutoTokenizer.from_pretrained(**_where(source))
        model = kind.from_pretrained(**_where(source), **{"dtype": source.dtype} | options)
    check_was_quantized(source, any(map(is_weight_only, model.parameters())))
    return model if "device_map" in options else model.to(device), tokenizer


def check_decoder_only(source: ModelSource, config: Any) -> None:
    if config.is_encoder_decoder:
        raise CacheError(
            f"{source.name} is an encoder-decoder model, and this command runs decoder-only ones. Use cachekit batch."
        )


def _where(source: ModelSource) -> dict[str, Any]:
    """The arguments with which `from_pretrained` finds it."""
    name, file = source.gguf or (os.path.expanduser(source.name), None)
    return {"pretrained_model_name_or_path": name, **({"gguf_file": file} if file else {}), **_hub(source)}


def _hub(source: ModelSource) -> dict[str, Any]:
    return {"revision": source.revision or "main", "trust_remote_code": source.trust_remote_code}


def usable_device(name: str | None) -> torch.device:
    if name == "cuda" or (name is None and torch.cuda.is_available()):
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"  # under torchrun, each rank has its own
    try:
        probe = torch.zeros(1, device=name or "cpu")
        probe.item()
        return probe.device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise CacheError(f"Cannot use the device {name!r}: {_first_sentence(error)}. Try --device cpu.") from error


@contextmanager
def explained(source: ModelSource) -> Iterator[None]:
    try:
        yield
    except CacheError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise CacheError(f"{source.name} comes with its own code. Pass --trust-remote-code to run it.") from error
        reason = _first_sentence(error)
        if isinstance(error, OSError) and not Path(source.name).exists():
            at = f" at revision {source.revision!r}" if source.revision else ""
            reason = f"it is not a folder, and the hub did not give a model of that name{at} ({reason})"
        raise CacheError(f"Cannot load {source.name}: {reason}.") from error


def _first_sentence(error: Exception) -> str:
    return " ".join(str(error).split()).split(". ")[0].rstrip(".")[:240] or type(error).__name__
