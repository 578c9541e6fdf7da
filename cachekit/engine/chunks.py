"""What a forward costs on a device, and so how a prompt is split into chunks."""

from collections.abc import Iterator

import torch

from cachekit.engine.runner import Runner
from cachekit.model.kinds import mask_ignores_window

# Tokens in one forward, over all rows. A CPU gains nothing from more, and masked attention wastes half a chunk squared.
_CPU_CHUNK = 512
_ACCELERATOR_CHUNK = 4096
_FLASH_CHUNK = 16384  # where memory does not grow with the chunk times the length
_SMALLEST_CHUNK = 128
UNPADDED_DEVICES = {"cpu"}
WORTH_A_FORWARD = 8  # tokens that must be saved for a CPU to gain from splitting a forward
# An accelerator computes this many tokens in the time that it takes to start a forward, so it gains from padding.
ACCELERATOR_FORWARD = 1024


def gains_from_padding(device: torch.device) -> bool:
    return device.type not in UNPADDED_DEVICES


def tokens_worth_a_forward(device: torch.device) -> int:
    """The work that must be saved for one more forward to pay."""
    return ACCELERATOR_FORWARD if gains_from_padding(device) else WORTH_A_FORWARD


def scored_tokens(device: torch.device) -> int:
    """In one forward, over all rows. Each has logits over the whole vocabulary."""
    return _ACCELERATOR_CHUNK // 2 if gains_from_padding(device) else _CPU_CHUNK


def chunk_ends(runner: Runner, start: int, stop: int, pads: list[int], long_rope: bool) -> Iterator[int]:
    """Where each forward over columns `start` to `stop` ends."""
    size = chunk_size(runner, len(pads)) if stop - start > 1 else 1
    while start < stop:
        end = start + (size or stop)
        if runner.profile.traits.cold_scan == "refuse":
            end = start + 1 if start else stop
        elif long_rope:
            assert runner.profile.rope_threshold is not None
            # The model picks frequencies by the last position in the forward.
            end = stop if runner.profile.dynamic_rope else max(end, min(pads) + runner.profile.rope_threshold + 1)
        if start < max(pads):
            end = max(end, start + 2)  # recurrent layers take a single token to be real, whatever the mask says
        yield (start := min(end, stop))


def chunk_size(runner: Runner, rows: int) -> int | None:
    """In columns. None where a prompt must go in one forward."""
    if any(runner.output_flags.values()):
        return None
    if runner.chunk is not None:
        return runner.chunk
    if runner.profile.why_fed_as_given() or mask_ignores_window(runner.model.config, runner.cache.plan.specs):
        return None  # chunks could change the result
    if runner.profile.traits.cold_scan and runner.device.type != "cpu":
        return None  # chunks would trade a fused scan for a Python loop
    size = _CPU_CHUNK if runner.device.type == "cpu" else _ACCELERATOR_CHUNK
    return max((_FLASH_CHUNK if _attends_in_tiles(runner) else size) // rows, _SMALLEST_CHUNK)


def rows_in_a_chunk(runner: Runner, rows: int, count: int) -> int:
    """Of rows that each lack `count` tokens. Latent attention expands a row's whole history for each chunk."""
    is_latent = runner.device.type == "cpu" and vars(runner.profile.decoder).get("kv_lora_rank")
    is_split = is_latent and count > _SMALLEST_CHUNK and chunk_size(runner, 1) == _CPU_CHUNK
    return max(_CPU_CHUNK // count, 1) if is_split else rows


def _attends_in_tiles(runner: Runner) -> bool:
    return (
        runner.device.type == "cuda"
        and not runner.hidden_layers  # a forward then keeps each layer's output
        and runner.model.dtype.itemsize == 2
        and runner.model.config._attn_implementation != "eager"
        and "logits_to_keep" in runner.profile.convention.parameters
        and {spec.kind for spec in runner.cache.plan.specs} <= {"full", "sliding", "none"}
    )
