"""One forward of a model over a cache, and the rules for splitting a prompt into such forwards."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from cachekit.decoding.prompt import Source
from cachekit.errors import CacheError
from cachekit.kernels.products import fast_products
from cachekit.layers.cache import Cache, Snapshot
from cachekit.layers.encoder_decoder import outer
from cachekit.model.architectures import traits_of
from cachekit.model.convention import Convention
from cachekit.model.kinds import context_of, decoder_of, layer_specs, mask_ignores_window, rotary_threshold
from cachekit.model.wrappers import is_spread, uncompiled, unwrap
from cachekit.plan.plan import CachePlan
from cachekit.plan.sizing import Sizing
from cachekit.steps.settings import Compiling
from cachekit.steps.stepper import Stepper, stepper_for

# Tokens in one forward, over all rows. A CPU gains nothing from more, and masked attention wastes half a chunk squared.
_CHUNK_TOKENS = {"cpu": 512}
_ACCELERATOR_CHUNK_TOKENS = 4096
_SMALLEST_CHUNK = 128


class Runner:
    def __init__(self, model: Any, chunk: int | None = None) -> None:
        self.model, self.call = unwrap(model), uncompiled(model)
        config = self.model.config
        if not self.model.can_generate():
            raise CacheError(f"{type(self.model).__name__} predicts no tokens. Load it with AutoModelForCausalLM.")
        self.chunk = chunk
        self.traits, self.decoder = traits_of(config), decoder_of(config)
        self.convention = Convention.of(self.model)
        self.threshold, self.drifts = rotary_threshold(self.decoder)
        self.first_position = self.decoder.pad_token_id + 1 if self.traits.positions_after_pad else 0
        embeddings = (self.model.get_output_embeddings if self.convention.side else self.model.get_input_embeddings)()
        self.vocab = getattr(embeddings, "num_embeddings", None) or self.decoder.vocab_size
        self.attends = any(spec.attends for spec in layer_specs(config))
        self.extras: dict[str, Any] = {}
        self.progress: Callable[[int], None] | None = None
        self.compiling = Compiling(False)
        self.stepper: Stepper | None = None

    def compile_for(self, cache: Cache, compiling: Compiling) -> None:
        self.stepper, self.compiling = stepper_for(self.model, cache, compiling), compiling

    @property
    def device(self) -> torch.device:
        """Where inputs go. accelerate leaves offloaded weights on the meta device, and moves inputs itself."""
        return torch.device("cpu") if (device := self.model.device).type == "meta" else device

    def is_long(self, tokens: int) -> bool:
        """Whether a forward that reaches this many tokens uses other rotary frequencies than a short one."""
        return self.threshold is not None and tokens > self.threshold

    def takes_padding(self, length: int) -> bool:
        if not self.convention.takes_positions and not self.traits.relative_positions:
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
        source: Source | None = None,
    ) -> torch.Tensor:
        """Feed columns `start` to `stop`, of which each row's first `pads` are padding. Returns `[batch, vocab]`."""
        device, encoded = self.device, None if source is None else (source.hidden, source.mask)

        def eager() -> torch.Tensor:
            moved = {name: t.to(device) if isinstance(t, torch.Tensor) else t for name, t in inputs.items()}
            mask = (torch.arange(stop) >= torch.tensor(pads)[:, None]).to(device, torch.long) if any(pads) else None
            places = None if positions is None else positions.to(device)
            given = self.convention.arguments(moved, outer(cache), start, mask, places, encoded, keep=1)
            # Inference mode saves a few percent, but what is made in it can never be changed outside. A first
            # forward, transformers' own layers and changing rotary frequencies all make tensors that are kept.
            keeps_tensors = stop - start > 1 or not start or self.threshold or cache.plan._has_stock_layers
            with (
                torch.no_grad() if keeps_tensors else torch.inference_mode(),
                fast_products(device, len(pads) * (stop - start)),
            ):
                return self.call(**given, **self.extras).logits

        try:
            if self.stepper and stop - start == 1 and inputs.keys() == {"input_ids"} and positions is not None:
                logits = self.stepper.run(cache, inputs["input_ids"], positions, pads, encoded, eager)
            else:
                logits = eager()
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

    def add_layers(self, cache: Cache, snapshot: Snapshot) -> None:
        """A model that loops over its layers adds cache layers in its first forward. Have it add them now."""
        if snapshot.keys() - cache._parts().keys():
            self._probe(cache, None)
            cache._clear()

    def homes(self, plan: CachePlan, source: Source | None) -> dict[str, torch.device]:
        """The device of each part of a cache, where that may not be the model's."""
        if not (plan._sizing.offloaded or is_spread(self.model)):
            return {}
        self._probe(cache := Cache(replace(plan, _sizing=Sizing(offloaded=plan._sizing.offloaded))), source)
        return {name: t.device for name, part in cache._parts().items() for t in part.tensors.values()}

    def _probe(self, cache: Cache, source: Source | None) -> None:
        token = torch.zeros(1, 1, dtype=torch.long)
        self.forward(cache, {"input_ids": token}, 0, 1, [0], token, source and source.select([0]))
