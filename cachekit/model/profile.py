"""All that cachekit knows of one model. Each `why_...` gives a reason against something, or None if it is safe."""

import inspect
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from transformers import GenerationMixin
from transformers.modeling_outputs import BaseModelOutput

from cachekit.errors import CacheError
from cachekit.model.adapters import Adapters
from cachekit.model.architectures import traits_of
from cachekit.model.foreign import Foreign, foreign_name
from cachekit.model.identity import Watch
from cachekit.model.kinds import context_of, decoder_of, layer_specs, rotary_threshold
from cachekit.model.walk import Version
from cachekit.model.wrappers import uncompiled, unwrap

Encoded = tuple[torch.Tensor, torch.Tensor | None]  # an encoder's output and its mask
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")
_POSITION_TABLES = ("embed_positions", "pos_encoding")  # the buffers of GPT-J and CTRL
_MEDIA = re.compile(
    "image|pixel|video|audio|patch|feature|grid|spatial|crop|downsample|bbox|global_attention_mask|_sizes$|_lengths$"
)
# A model that replaces one of these has a loop of its own, with its own expectations of the cache.
_LOOP_STEPS = ("_sample", "_beam_search", "_assisted_decoding", "_prefill", "_prepare_cache_for_generation")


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


class _Now(NamedTuple):
    version: Version
    device: torch.device
    dtype: torch.dtype
    why_random: str | None


class Profile:
    """Made for one call or state. Facts are read when first asked for, as a refused model may lack some."""

    def __init__(self, given: Any) -> None:
        self.given, self.model = given, unwrap(given)
        self.config, self.traits = self.model.config, traits_of(self.model.config)
        self.name = self.config.model_type or type(self.model).__name__
        self._last: _Now | None = None

    @classmethod
    def for_state(cls, given: Any) -> "Profile":
        """Refuses a model that only its own `generate` can run."""
        if reason := (profile := cls(given)).why_no_state():
            raise CacheError(f"{reason}.")
        return profile

    # How to call it.

    @cached_property
    def call(self) -> Any:
        return uncompiled(self.given)

    @cached_property
    def convention(self) -> Convention:
        parameters = tuple(inspect.signature(self.model.forward).parameters)
        return Convention(parameters, "decoder_" if self.has_encoder else "", self.traits.mask_new_tokens_only)

    @property
    def has_encoder(self) -> bool:
        return bool(self.config.is_encoder_decoder)

    @property
    def device(self) -> torch.device:
        """Where inputs go. accelerate leaves offloaded weights on the meta device, and moves inputs itself."""
        return self._now.device

    @property
    def _now(self) -> _Now:
        """Facts that take a walk through the modules, as of the last time that the watch was read."""
        if (now := self._last) is None or now.version is not self.watch.latest:
            device, version = self.model.device, self.watch.latest
            device = torch.device("cpu") if device.type == "meta" else device
            now = self._last = _Now(version, device, self.model.dtype, self._why_random() if version.training else None)
        return now

    @property
    def dtype(self) -> torch.dtype:
        return self._now.dtype

    @cached_property
    def decoder(self) -> Any:
        """The config of the part that generates."""
        return decoder_of(self.config)

    @cached_property
    def vocab(self) -> int:
        model = self.model
        embeddings = model.get_output_embeddings() if self.has_encoder else model.get_input_embeddings()
        return getattr(embeddings, "num_embeddings", None) or self.decoder.vocab_size

    @cached_property
    def context(self) -> int | None:
        return context_of(self.config)

    @cached_property
    def most_tokens(self) -> int | None:
        """For a model that has a table with a row for each position, and so fails past its end."""
        context, sizes = self.context or getattr(self.decoder, "max_target_positions", None) or 0, []
        for part in self.watch.walk.modules:
            own = part.attributes
            if "num_embeddings" in own and re.search("wpe$|position", part.path):
                sizes.append((part.path, own["num_embeddings"], own.get("offset", 0)))
            sizes += [
                (part.path, len(t), 0) for name in _POSITION_TABLES if (t := own["_buffers"].get(name)) is not None
            ]
        decoder = self.model.get_decoder()
        home = next((part.path for part in self.watch.walk.modules if part.attributes is vars(decoder)), "")
        fitting = [size - offset for path, size, offset in sizes if path.startswith(home) and 0 <= size - context <= 2]
        return min(fitting) - self.first_position if fitting else None

    @property
    def has_position_table(self) -> bool:
        return self.most_tokens is not None

    def check_positions(self, tokens: int) -> None:
        """Before a forward. On CUDA a lookup past a table's end kills the process."""
        if tokens > (self.most_tokens or tokens):
            raise CacheError(
                f"The model has positions for {self.most_tokens} tokens and this call needs more. Shorten the text."
            )

    @cached_property
    def placeholders(self) -> list[int]:
        """The token ids that stand for images or audio."""
        configs = [self.config, *(getattr(self.config, name, None) for name in ("vision_config", "audio_config"))]
        tokens = {getattr(config, name, None) for config in configs for name in _PLACEHOLDERS}
        return sorted(token for token in tokens if isinstance(token, int))

    @cached_property
    def media_inputs(self) -> set[str]:
        """Those of its forward's inputs that hold or describe images or audio, if these have been checked."""
        return set(filter(_MEDIA.search, self.convention.parameters)) if self.traits.media_checked else set()

    @cached_property
    def encoder_inputs(self) -> set[str]:
        """The inputs that its encoder reads and its decoder does not."""
        return {self.model.main_input_name, self.encoder_input, *self.media_inputs}

    @cached_property
    def encoder_input(self) -> str:
        """The main one of those, as `generate` picks it."""
        return getattr(getattr(self.model, "encoder", self.model), "main_input_name", self.model.main_input_name)

    def encoded(self, outputs: Any, mask: torch.Tensor | None) -> Encoded:
        """What its decoder needs. An encoder that changes its input's length returns the mask for its output."""
        return outputs[0], mask if self.traits.rebuilds_encoder_mask else getattr(outputs, "attention_mask", mask)

    @cached_property
    def first_position(self) -> int:
        return self.decoder.pad_token_id + 1 if self.traits.positions_after_pad else self.traits.first_position

    # Its rotary frequencies.

    @cached_property
    def rope_threshold(self) -> int | None:
        """The length past which they change."""
        return rotary_threshold(self.decoder)[0]

    @cached_property
    def dynamic_rope(self) -> bool:
        """Whether they then go on changing with each token."""
        return rotary_threshold(self.decoder)[1]

    def is_long(self, tokens: int) -> bool:
        """Whether a forward that reaches this many tokens uses other frequencies than a short one."""
        return self.rope_threshold is not None and tokens > self.rope_threshold

    def rotates_otherwise(self, shorter: int, longer: int) -> bool:
        """Whether rows of these lengths need different frequencies."""
        return self.is_long(longer) and (shorter < longer if self.dynamic_rope else not self.is_long(shorter))

    def reset_rotary(self) -> None:
        """With dynamic frequencies a model keeps those of its longest row so far, and would use them for the next."""
        for module in self.watch.modules if self.dynamic_rope else ():
            own, original = vars(module), getattr(module, "original_max_seq_len", None)
            for name in [name for name in own if name.endswith("max_seq_len_cached")] if original else ():
                if own[name] > original:
                    prefix, own[name] = name.removesuffix("max_seq_len_cached"), original
                    module.register_buffer(f"{prefix}inv_freq", getattr(module, f"{prefix}original_inv_freq"), False)

    # Foreign code.

    @cached_property
    def watch(self) -> Watch:
        return Watch(self.given._modules.get("_orig_mod", self.given), self.model)  # without torch.compile's wrapper

    @property
    def foreign(self) -> tuple[Foreign, ...]:
        """As of the last time that the watch was read."""
        return self.watch.latest.foreign

    @property
    def prepares_inputs(self) -> bool:
        """Whether a state must pass each forward's inputs through the model's `prepare_inputs_for_generation`."""
        return not self.convention.is_old and any(code.input_step for code in self.foreign)

    @property
    def adapters(self) -> Adapters:
        return self.watch.walk.adapters

    def why_foreign(self) -> str | None:
        return f"the model has {self.foreign[0].what}, which may depend on how it is fed" if self.foreign else None

    def why_not_per_token(self) -> str | None:
        """`why_foreign`, unless the caller has vouched for that code."""
        return self.why_foreign() if self.foreign and not self.watch.is_per_token else None

    def why_random(self) -> str | None:
        """Why two forwards of the same tokens may give other keys."""
        return self._now.why_random

    def _why_random(self) -> str | None:
        for module in self.watch.modules:
            own = vars(module)
            rates = [own["p"]] if "Dropout" in type(module).__name__ and "p" in own else []
            rates += [value for name, value in own.items() if name.endswith(("dropout", "layerdrop", "jitter_noise"))]
            if module.training and any(isinstance(rate, float) and rate > 0 for rate in rates):
                return "the model is in training mode and has dropout, which model.eval() turns off"
        return None

    def why_fed_as_given(self) -> str | None:
        """Against saving work by chunking a prompt, or by computing equal tokens once."""
        return self.why_not_per_token() or self.why_random()

    # What it can take.

    def why_no_state(self) -> str | None:
        if not self.model.can_generate():
            return f"{type(self.model).__name__} predicts no tokens. Load it with AutoModelForCausalLM"
        way_out = "Call model.generate, with or without the patch"
        if reason := self.traits.refusal or self.traits.state_refusal:
            return f"cachekit cannot serve {self.name}: {reason}. Use model.generate instead"
        for module in self.watch.modules[: self.watch.modules.index(self.model)]:
            if type(module).__module__ == "peft.peft_model" and module.has_active_enabled_adapter:
                adapter = module.active_peft_config
                if adapter.is_prompt_learning:
                    return f"A state cannot hold the virtual tokens of PEFT's prompt learning. {way_out}"
                if getattr(adapter, "alora_invocation_tokens", None):
                    return f"A state cannot tell an activated LoRA (aLoRA) where its invocation began. {way_out}"
        if self.adapters.by_row:
            return f"A state cannot carry PEFT's adapter_names. {way_out}, or give Batcher.add an adapter"
        for code in self.foreign if self.prepares_inputs else ():
            if code.input_step not in (None, "prepare_inputs_for_generation"):
                return f"The model has {code.what}, which a state does not call. {way_out}"
        return None

    def why_own_loop(self) -> str | None:
        model = self.model
        for step in _LOOP_STEPS:
            checked = self.traits.replaces_cross_cache and step == "_prepare_cache_for_generation"
            inherited = getattr(type(model), step) is getattr(GenerationMixin, step)
            if not (inherited or checked) or foreign_name(getattr(model, step)):
                return f"{type(model).__name__} has its own {step}"
        if type(model).generate is not GenerationMixin.generate and not self.traits.generate_checked:
            return f"{type(model).__name__} has its own generate"
        if hasattr(model, "_reorder_cache"):
            return f"{type(model).__name__} has its own _reorder_cache"
        if not self.config.is_encoder_decoder and model.main_input_name != "input_ids":
            return f"{type(model).__name__} reads {model.main_input_name} in place of a prompt"
        return None

    def why_no_padding(self, length: int) -> str | None:
        """Against padding before a row's tokens, in a batch of `length` columns."""
        counts, reason = self.traits.counts_padding, f"{self.name} counts padding as positions"
        if not self.convention.takes_positions and not self.traits.relative_positions:
            return reason if self._attends else None
        if isinstance(counts, str):
            return (
                f"{reason} once a batch is as long as its {counts}" if length >= getattr(self.decoder, counts) else None
            )
        return reason if counts else None

    def why_no_media(self) -> str | None:
        """Against serving its images, audio or encoder unasked."""
        if reason := self.traits.media_refusal or self.traits.state_refusal:
            return reason
        return (
            None if self.traits.media_checked else f"{self.name} has not been checked with images, audio or an encoder"
        )

    def why_no_later_media(self) -> str | None:
        """Against reading images or audio into a cache that already holds tokens."""
        return self.traits.media_first_only or self.why_two_way or self.why_no_media()

    @cached_property
    def why_two_way(self) -> str | None:
        """Why a token of the prompt may attend to those after it."""
        decoder, both_ways = self.decoder, "so its prompt attends both ways"
        if any(getattr(config, "is_causal", None) is False for config in (self.config, decoder)):
            return f"the config has is_causal=False, {both_ways}"
        if getattr(decoder, "use_bidirectional_attention", None) in (True, "all"):
            return f"the config has use_bidirectional_attention, {both_ways}"
        for part in () if self.has_encoder or self.traits.causal_by_mask else self.watch.walk.modules:
            own = part.attributes
            if own.get("is_causal") is False and own.get("config") is decoder and _is_self_attention(part.path):
                return f"{part.name} has is_causal=False, {both_ways}"
        return None

    @cached_property
    def _attends(self) -> bool:
        return any(spec.attends for spec in layer_specs(self.config))


def _is_self_attention(path: str) -> bool:
    return path.endswith(("attn", "attention", "attention.self")) and not re.search("cross|encoder|x_attn", path)
