"""`output_hidden_states` and `output_attentions` in a patched call."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from transformers.modeling_outputs import CausalLMOutputWithPast, Seq2SeqLMOutput

from cachekit.errors import CacheError
from cachekit.graphs.hidden import HiddenForm, all_hidden_states, packed, picked

if TYPE_CHECKING:
    from cachekit.patching.request import GenerateRequest

FLAGS = ("output_hidden_states", "output_attentions")


def against_outputs(request: "GenerateRequest") -> Iterator[str]:
    """They are transformers' only if the prompt goes in one forward, and each step is the loop's own."""
    reasons = {
        "a cache that holds tokens": request.has_our_cache and request.cache.get_seq_length(),
        "drafts": request.speculates,
        "chunks": request.asks_for_chunks,
        "a rolling cache": request.rolls,
        "images or audio in the prompt": request.media,
        "rotary frequencies that change": request.profile.rope_threshold,
    }
    for name in request.output_flags:
        yield from (f"cachekit does not serve {name} with {what}" for what, applies in reasons.items() if applies)


class StepOutputs:
    """Has a graph return the hidden states that the prefill did. `form` is None if no graph can."""

    def __init__(self, prefill: Any, has_encoder: bool) -> None:
        every, self.has_encoder = all_hidden_states(prefill), has_encoder
        self.count, self.layers = len(every), tuple(place for place, own in enumerate(every) if own is not None)
        self.form: HiddenForm | None = None
        with suppress(CacheError):
            self.form = HiddenForm.of(picked(prefill, self.layers)) if self.layers else None

    def packed(self, outputs: Any) -> torch.Tensor:
        return packed(outputs.logits, picked(outputs, self.layers))

    def unpacked(self, both: torch.Tensor, cache: Any) -> Any:
        assert self.form is not None
        logits, states = self.form.unpacked(both)
        found = dict(zip(self.layers, states.movedim(2, 0).contiguous().unbind(), strict=True))
        every = tuple(map(found.get, range(self.count)))
        if self.has_encoder:
            return Seq2SeqLMOutput(logits=logits, cache=cache, decoder_hidden_states=every)
        return CausalLMOutputWithPast(logits=logits, cache=cache, hidden_states=every)
