"""Answers a line that has beams, with `generate` under the patch."""

from typing import Any, NamedTuple

import torch

from cachekit.patching.patch import patch


class Beam(NamedTuple):
    """As a request that has ended."""

    tokens: list[int]
    finish_reason: str
    error: None = None


def search_beams(
    model: Any, ids: list[int], seed: int | None, settings: dict[str, Any], options: dict[str, Any]
) -> list[Beam]:
    """`settings` are the patch's, and `options` are for `generate`."""
    prompt = torch.tensor([ids], device=model.device)
    if seed is not None:  # `generate` takes no generator. A request with a seed has its own
        torch.manual_seed(seed)
    with patch(**settings):
        given = {"attention_mask": torch.ones_like(prompt), "return_dict_in_generate": True}
        found = model.generate(prompt, **options | given)
    ends = options.get("eos_token_id", model.generation_config.eos_token_id)
    start, beams = 1 if model.config.is_encoder_decoder else len(ids), []
    # Rows are filled up to the longest, and have no beam's index there.
    for row, count in zip(found.sequences.tolist(), (found.beam_indices >= 0).sum(1).tolist(), strict=True):
        tokens = row[start : start + count]
        has_stopped = count < options["max_new_tokens"] or tokens[-1] in (ends if isinstance(ends, list) else [ends])
        beams.append(Beam(tokens, "stop" if has_stopped else "length"))
    return beams
