"""What a benchmark is asked to run."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from cachekit.errors import CacheError

T = TypeVar("T")


@dataclass(frozen=True)
class Workload:
    prompt: str
    context: int | None
    batch: int
    tokens: int
    warmup: int
    block: int | None
    threads: int
    reserve: int | None
    compile: bool
    quantized: bool
    only: str | None
    background: bool
    beams: int | None
    lookup: int | None
    prompt_tokens: tuple[int, int]  # the least and the most, for requests
    new_tokens: tuple[int, int]
    recall: bool = True  # of planted facts, beside the KL

    def ids(self, tokenizer: Any, device: torch.device, length: int | None) -> torch.Tensor:
        """The prompt, repeated or cut to `length`: `[batch, length]`. Rows begin differently, so none is shared."""
        if not (ids := tokenizer(self.prompt)["input_ids"]):
            raise CacheError("The prompt is empty.")
        length = length or len(ids)
        first, *rest = (ids * (length // len(ids) + 1))[:length]
        return torch.tensor([[(first + row) % len(tokenizer), *rest] for row in range(self.batch)], device=device)

    def chosen(self, contenders: dict[str, T]) -> dict[str, T]:
        if self.only is None:
            return contenders
        names = [name.strip() for name in self.only.split(",")]
        if unknown := [name for name in names if name not in contenders]:
            raise CacheError(f"No contender {unknown[0]!r} in this run. It has: {', '.join(contenders)}.")
        return {name: value for name, value in contenders.items() if name in names}
