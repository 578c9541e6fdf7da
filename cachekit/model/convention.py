"""The names under which a model's forward takes its inputs."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from cachekit.model.architectures import traits_of

Encoded = tuple[torch.Tensor, torch.Tensor | None]  # an encoder's output and its mask


@dataclass
class EncoderOutput(BaseModelOutput):
    """Has what any checked model reads from its encoder's output."""

    attention_mask: torch.Tensor | None = None
    router_logits: None = None


def encoder_outputs(hidden: torch.Tensor, mask: torch.Tensor | None) -> EncoderOutput:
    return EncoderOutput(last_hidden_state=hidden, attention_mask=mask)


@dataclass(frozen=True)
class Convention:
    parameters: tuple[str, ...]
    prefix: str  # "decoder_" where the plain names are the encoder's
    mask_new_tokens_only: bool

    @classmethod
    def of(cls, model: Any) -> "Convention":
        prefix = "decoder_" if model.config.is_encoder_decoder else ""
        return cls(
            tuple(inspect.signature(model.forward).parameters), prefix, traits_of(model.config).mask_new_tokens_only
        )

    @property
    def takes_positions(self) -> bool:
        return self.prefix + "position_ids" in self.parameters

    @property
    def is_old(self) -> bool:
        """Code from the hub may be written for releases that called the cache `past_key_values`."""
        return "past_key_values" in self.parameters and "cache" not in self.parameters

    def arguments(
        self,
        inputs: dict[str, Any],
        cache: Any,
        start: int | torch.Tensor,
        mask: torch.Tensor | None,
        positions: torch.Tensor | None,
        encoded: Encoded | None,
        keep: int,
    ) -> dict[str, Any]:
        """For `inputs` that follow `start` columns. `mask` begins at column 0; `keep` counts logits, 0 for all."""
        prefix, parameters = self.prefix, self.parameters
        first = inputs["input_ids"] if "input_ids" in inputs else inputs["inputs_embeds"]
        given = {prefix + name: value for name, value in inputs.items()}
        given.update({"past_key_values" if self.is_old else "cache": cache, "use_cache": True, "return_dict": True})
        if mask is not None:
            given[prefix + "attention_mask"] = mask[:, start:] if self.mask_new_tokens_only else mask
        if positions is not None and self.takes_positions:
            given[prefix + "position_ids"] = positions
        if encoded is not None:
            given.update(encoder_outputs=encoder_outputs(*encoded), attention_mask=encoded[1])
        if "cache_position" in parameters:
            given["cache_position"] = torch.arange(first.shape[1], device=first.device) + start
        if "logits_to_keep" in parameters:
            given["logits_to_keep"] = keep
        return given
