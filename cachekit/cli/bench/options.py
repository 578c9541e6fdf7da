"""What a benchmark is asked to run."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any, TypeVar

from typer import Option

from cachekit.cli.bench.shapes import SHAPES
from cachekit.cli.options import Batch, Dtype, Loading, Precision
from cachekit.errors import CacheError

T = TypeVar("T")
Tokens = Annotated[int, Option(min=2, help="Tokens to measure.")]
Only = Annotated[str | None, Option(help="Run only these contenders, separated by commas.")]
Compiled = Annotated[bool, Option(help="Include the torch.compile contenders.")]
Quantized = Annotated[bool, Option("--quantized", help="Add contenders with 4-bit caches.")]

_RANDOM = f"Build MODEL with random weights. It is a config.json, its folder, or one of {', '.join(SHAPES)}."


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
