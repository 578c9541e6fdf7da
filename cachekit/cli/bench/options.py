"""What a benchmark is asked to run."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any, TypeVar

from typer import Option

from cachekit.cli.options import Batch, Dtype, Loading, Precision
from cachekit.errors import CacheError

T = TypeVar("T")
Tokens = Annotated[int, Option(min=2, help="Tokens to measure.")]
Only = Annotated[str | None, Option(help="Run only these contenders, separated by commas.")]
Compiled = Annotated[bool, Option(help="Include the torch.compile contenders.")]
Quantized = Annotated[bool, Option("--quantized", help="Add contenders with 4-bit caches.")]

# The sizes of two public models, so that `--random-weights` needs no file.
SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": {
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
    },
}
_RANDOM = f"Build MODEL with random weights. It is a config.json, its folder, {' or '.join(SHAPES)}."


class Attention(StrEnum):
    sdpa = "sdpa"
    eager = "eager"


@dataclass(frozen=True)
class Setup(Loading):
    """The model, and where it runs."""

    precision: Precision = Dtype.float32
    device: Annotated[str, Option(help="cpu, cuda, cuda:1, ...")] = "cpu"
    random_weights: Annotated[bool, Option("--random-weights", help=_RANDOM)] = False
    window: Annotated[int | None, Option(min=2, help="Run Llama weights as Mistral with this window.")] = None
    threads: Annotated[int, Option(min=1, help="torch's thread count.")] = 1
    attention: Annotated[Attention | None, Option("--attention", "--attn-implementation")] = None


@dataclass(frozen=True)
class Workload:
    """The prompts, and the contenders that get them."""

    prompt: Annotated[str, Option(help="The prompt.")] = "The future of artificial intelligence is"
    context: Annotated[int | None, Option(min=1, help="Repeat or cut the prompt to this many tokens.")] = None
    batch: Batch = 1
    only: Only = None

    def ids(self, tokenizer: Any, device: Any, default_length: int | None = None) -> Any:
        """The prompt, repeated or cut: `[batch, length]`. Rows begin differently, so none is shared."""
        import torch

        if not (ids := tokenizer(self.prompt)["input_ids"]):
            raise CacheError("The prompt is empty.")
        length = self.context or default_length or len(ids)
        first, *rest = (ids * (length // len(ids) + 1))[:length]
        return torch.tensor([[(first + row) % len(tokenizer), *rest] for row in range(self.batch)], device=device)


@dataclass(frozen=True)
class Decoding:
    """How many steps are timed, and which contenders there are beside the usual ones."""

    tokens: Tokens = 64
    warmup: Annotated[int, Option(min=0, help="Tokens to discard first.")] = 32
    block: Annotated[int | None, Option(min=1, help="Steps timed as one; 1 on a CPU, else 16.")] = None
    reserve: Annotated[int | None, Option(min=1, help="Add static caches of this many slots.")] = None
    compile: Compiled = True
    quantized: Quantized = False
    background: Annotated[bool, Option("--background", help="Add cachekit compiling in the background.")] = False


def chosen(contenders: dict[str, T], only: str | None) -> dict[str, T]:
    """Those that `--only` names."""
    if only is None:
        return contenders
    names = [name.strip() for name in only.split(",")]
    if unknown := [name for name in names if name not in contenders]:
        raise CacheError(f"No contender {unknown[0]!r} in this run. It has: {', '.join(contenders)}.")
    return {name: value for name, value in contenders.items() if name in names}
