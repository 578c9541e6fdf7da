"""What further tokens in a step cost. It goes by sizes and by the processor's features, never by the clock."""

from dataclasses import dataclass

import torch

from cachekit.kernels.emit import has_instructions, multiplies_pairs
from cachekit.model.experts import are_experts
from cachekit.model.profile import Profile
from cachekit.model.storage import is_weight_only
from cachekit.model.walk import WEIGHTS
from cachekit.plan.plan import CachePlan

# The tokens that are multiplied in the time that it takes to read a weight, for each of its bytes.
_AVX2, _AVX512, _ACCELERATOR = 1.25, 2.0, 32
_PAIRS = 2.5  # times as many, where linear layers multiply bfloat16 as it is. Attention does not
_ATTENTION = 1.3  # its time for a product, over a linear layer's
_EXPERTS = 0.5  # of a step, for each further token, which reads experts of its own
_RECORDING = 280e6  # bytes of weights that could be read while one layer is recorded
_DEAREST_RECORDING = 32  # steps; a tiny model's step is mostly Python


def has_experts(profile: Profile) -> bool:
    return any(are_experts(part.attributes) for part in profile.watch.walk.modules)


@dataclass(frozen=True)
class Costs:
    free: float  # tokens; up to about this many, a step waits for memory
    each_key: float  # the time to attend to a token in one layer, over that of a token's linear layers
    windows: tuple[int | None, ...]  # of the layers that attend
    each_token: float
    recording: float  # in steps

    @classmethod
    def of(cls, profile: Profile, plan: CachePlan) -> "Costs":
        weights = profile.watch.walk.tensors(WEIGHTS)
        count, size = max(sum(weight.numel() for weight in weights), 1), profile.dtype.itemsize
        size = 1 if any(map(is_weight_only, weights)) else size  # 4 bits take as long to decode as 8 do to read
        rate = _ACCELERATOR if profile.device.type != "cpu" else _AVX512 if has_instructions("avx512f") else _AVX2
        in_pairs = profile.device.type == "cpu" and profile.dtype is torch.bfloat16 and multiplies_pairs()
        gain = _PAIRS if in_pairs else 1
        return cls(
            free=rate * gain * size,
            each_key=_ATTENTION * gain * 2 * (plan.hidden_size or 0) / count,
            windows=tuple(spec.window for spec in plan.specs if spec.attends),
            each_token=_EXPERTS * has_experts(profile),
            recording=min(len(plan.specs) * _RECORDING / (count * size), _DEAREST_RECORDING),
        )

    def step(self, tokens: int, length: int) -> float:
        """Over the time to read the weights, for that many tokens in all on rows of that length."""
        products = tokens / self.free
        keys = sum([min(window or length, length) for window in self.windows])
        # Reading and multiplying overlap, but not wholly.
        return (1 + products**3) ** (1 / 3) + products * keys * self.each_key + (tokens - 1) * self.each_token
