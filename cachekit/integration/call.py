"""One patched `generate` call. transformers' loops run as ever; the cache and the prefill are ours."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.modeling_outputs import CausalLMOutputWithPast

from cachekit.decoding.prefill import check_owner
from cachekit.errors import CacheError
from cachekit.factory import build_cache
from cachekit.integration.opening import Opening
from cachekit.layers.encoder_decoder import inner, outer
from cachekit.plan.options import generate_memory
from cachekit.plan.planner import make_plan

Original = Callable[..., Any]


class Call(Opening):
    speculating = False

    def run(self, generate: Original) -> Any:
        request = self.request
        if not request.served:
            self.check_stock_can_prefill()
        stripped = request.media if request.served else {}
        with self.cleanup:
            result = generate(self.model, **{k: v for k, v in request.arguments.items() if k not in stripped})
            if self.timeline is not None and self.outlives:
                self.record(self.timeline, result if isinstance(result, torch.Tensor) else result.sequences)
        return result

    # The hooks. Each stands in for the GenerationMixin method of its name.

    def prepare_cache_for_generation(
        self,
        original: Original,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: Any,
        batch_size: int,
        max_cache_length: int,
    ) -> Any:
        request = self.request
        self.copies = max(generation_config.num_beams, generation_config.num_return_sequences)
        self.beams = generation_config.num_beams > 1
        if request.has_our_cache:
            if request.arguments.get("cache_implementation") is not None:
                raise CacheError(
                    "generate got both a cache and cache_implementation. Pass the latter to prepare_cache."
                )
            generation_config.cache_implementation = None
        if self.cache is not None:
            check_owner(self.model, self.cache)
            if not request.served:
                self.leave_to_stock(self.cache, model_kwargs, generation_config, batch_size)
        elif request.served:
            drafts = generation_config.prompt_lookup_num_tokens or generation_config.num_assistant_tokens
            memory = generate_memory(generation_config, max_cache_length + drafts * request.speculates)
            plan = make_plan(self.model, memory, batch_size * self.copies)
            self.cache = build_cache(self.model, plan)
            model_kwargs["cache"] = outer(self.cache)
            return None
        return original(self.model, generation_config, model_kwargs, generation_mode, batch_size, max_cache_length)

    def prefill(
        self,
        original: Original,
        input_ids: torch.Tensor,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not self.start(input_ids, generation_config, model_kwargs, held_back=0):
            self.check_stock_can_prefill()
            return original(self.model, input_ids, generation_config, model_kwargs, *args, **kwargs)
        assert self.timeline is not None and self.timeline.ledger.logits is not None
        logits = self.timeline.ledger.logits.repeat_interleave(self.copies, 0)
        return CausalLMOutputWithPast(logits=logits[:, None], cache=model_kwargs["cache"])

    def sample(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        return original(self.stand_in if self.request.served else self.model, *args, **kwargs)

    beam_search = sample

    def assisted_decoding(self, original: Original, input_ids: torch.Tensor, **kwargs: Any) -> Any:
        if self.cache is not None:
            self.speculating = True
            # The first forward checks a draft too, and must have the prompt's last token to do so.
            if input_ids.shape[0] == 1:
                self.start(input_ids, kwargs["generation_config"], kwargs, held_back=1)
            self.cleanup.callback(self.cache._stop_recording)
        return self.sample(original, input_ids, **kwargs)

    def prepare_inputs_for_generation(
        self, original: Original, input_ids: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if self.speculating and self.cache is not None and inner(kwargs.get("cache")) is self.cache and not args:
            held = self.cache.get_seq_length()
            if held:
                kwargs["next_sequence_length"] = new = input_ids.shape[1] + self.lead - held
                if not kwargs.get("is_first_iteration") or self.timeline is not None:
                    self.cache.activate_past_recording(recurrent_states_to_keep=new - 1)
        return original(self.model, input_ids, *args, **kwargs)
