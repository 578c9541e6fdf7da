"""One forward of a model over a cache, and the rules for splitting a prompt into such forwards."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from cachekit.architectures import traits_of
from cachekit.errors import CacheError
from cachekit.kernels.products import fast_products
from cachekit.layers.cache import Cache, Snapshot
from cachekit.plan.kinds import decoder_of, layer_specs, mask_ignores_window
from cachekit.plan.planner import context_of, unwrap

# Tokens in one forward, over all rows. A CPU gains nothing from more, and masked attention wastes half a chunk squared.
_CHUNK_TOKENS = {"cpu": 512}
_ACCELERATOR_CHUNK_TOKENS = 4096
_SMALLEST_CHUNK = 128


class Runner:
    def __init__(self, model: Any, chunk: int | None = None) -> None:
        self.call, self.model = model, unwrap(model)
        config = self.model.config
        if config.is_encoder_decoder:
            raise CacheError(
                "prefill serves decoder-only models. For this one, pass prepare_cache(model) to model.generate."
            )
        if not self.model.can_generate():
            raise CacheError(f"{type(self.model).__name__} predicts no tokens. Load it with AutoModelForCausalLM.")
        self.chunk = chunk
        self.traits, self.decoder = traits_of(config), decoder_of(config)
        self.parameters = inspect.signature(self.model.forward).parameters
        self.threshold, self.drifts = _rotary_threshold(self.decoder)
        self.first_position = self.decoder.pad_token_id + 1 if self.traits.positions_after_pad else 0
        self.vocab = getattr(self.model.get_input_embeddings(), "num_embeddings", None) or self.decoder.vocab_size
        self.attends = any(spec.attends for spec in layer_specs(config))
        self.extras: dict[str, Any] = {}
        self.progress: Callable[[int], None] | None = None

    @property
    def device(self) -> torch.device:
        return self.model.device

    def is_long(self, tokens: int) -> bool:
        """Whether a forward that reaches this many tokens uses other rotary frequencies than a short one."""
        return self.threshold is not None and tokens > self.threshold

    def takes_padding(self, length: int) -> bool:
        if "position_ids" not in self.parameters and not self.traits.relative_positions:
            return not self.attends
        field = self.traits.counts_padding
        return length < getattr(self.decoder, field) if isinstance(field, str) else not field

    def chunks(self, cache: Cache, start: int, stop: int, pads: list[int], totals: tuple[int, ...]) -> Iterator[int]:
        """Where each forward over columns `start` to `stop` ends."""
        size = self._chunk_size(cache, len(pads)) if stop - start > 1 else 1
        while start < stop:
            end = start + (size or stop)
            if self.traits.cold_scan == "refuse":
                end = start + 1 if start else stop
            elif self.is_long(max(totals)):
                assert self.threshold is not None
                # The model picks frequencies by the last position in the forward.
                end = stop if self.drifts else max(end, min(pads) + self.threshold + 1)
            if start < max(pads):
                end = max(end, start + 2)  # recurrent layers take a single token to be real, whatever the mask says
            yield (start := min(end, stop))

    def _chunk_size(self, cache: Cache, rows: int) -> int | None:
        if any(self.extras.values()):
            return None
        if self.chunk is not None:
            return self.chunk
        # The first would change results. The second would trade a fused scan for a Python loop.
        if mask_ignores_window(self.model.config, cache.plan._specs) or (
            self.traits.cold_scan and self.device.type != "cpu"
        ):
            return None
        return max(_CHUNK_TOKENS.get(self.device.type, _ACCELERATOR_CHUNK_TOKENS) // rows, _SMALLEST_CHUNK)

    def forward(
        self,
        cache: Cache,
        inputs: dict[str, Any],
        start: int,
        stop: int,
        pads: list[int],
        positions: torch.Tensor | None,
    ) -> torch.Tensor:
        """Feed columns `start` to `stop`, of which each row's first `pads` are padding. Returns `[batch, vocab]`."""
        device = self.device
        given = {name: t.to(device) if isinstance(t, torch.Tensor) else t for name, t in inputs.items()}
        old_name = "past_key_values" in self.parameters and "cache" not in self.parameters
        given |= {"past_key_values" if old_name else "cache": cache, "use_cache": True, **self.extras}
        if any(pads):
            columns = torch.arange(start if self.traits.mask_new_tokens_only else 0, stop)
            given["attention_mask"] = (columns >= torch.tensor(pads)[:, None]).to(device, torch.long)
        if positions is not None and "position_ids" in self.parameters:
            given["position_ids"] = positions.to(device)
        if "cache_position" in self.parameters:
            given["cache_position"] = torch.arange(start, stop, device=device)
        if "logits_to_keep" in self.parameters:
            given["logits_to_keep"] = 1
        try:
            # Inference mode saves a few percent, but what is made in it can never be changed outside. A first
            # forward, transformers' own layers and changing rotary frequencies all make tensors that are kept.
            keeps_tensors = stop - start > 1 or not start or self.threshold or cache.plan._has_stock_layers
            with (
                torch.no_grad() if keeps_tensors else torch.inference_mode(),
                fast_products(device, len(pads) * (stop - start)),
            ):
                logits = self.call(**given, return_dict=True).logits
        except IndexError as error:
            if stop - min(pads) > (context := context_of(self.model.config) or stop):
                raise CacheError(
                    f"The model has positions for {context} tokens and this call needs more. Shorten the text."
                ) from error
            raise
        if cache.get_seq_length() != stop:
            raise CacheError(
                f"{type(self.model).__name__} left {cache.get_seq_length()} tokens in the cache, not {stop}. "
                "If gradient checkpointing is on, call model.eval(); otherwise use model.generate for this model."
            )
        if self.progress is not None:
            self.progress(stop)
        return logits[:, -1].to(torch.promote_types(logits.dtype, torch.float32), copy=True)

    def make_room(self, cache: Cache, snapshot: Snapshot) -> None:
        """A model that loops over its layers adds cache layers in its first forward. Have it add them now."""
        if snapshot.keys() - cache._parts().keys():
            token = torch.zeros(1, 1, dtype=torch.long)
            self.forward(cache, {"input_ids": token}, 0, 1, [0], token)
            cache.reset()


def _rotary_threshold(decoder: Any) -> tuple[int | None, bool]:
    """The length past which rotary frequencies change, and whether they then go on changing with each token."""
    rope = getattr(decoder, "rope_parameters", None) or {}
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        kind = parameters.get("rope_type") or ""
        if "dynamic" in kind:
            return decoder.max_position_embeddings, True
        if kind == "longrope" or (kind != "default" and "long_mscale" in parameters):
            return parameters["original_max_position_embeddings"], False
    return None, False
