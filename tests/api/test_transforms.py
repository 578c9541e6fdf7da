"""Forward-mode derivatives, `torch.func` and `torch.jit.trace`, which cannot follow a tensor into a page."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import cachekit
from tests.helpers import assert_right, tiny, tokens


def with_a_tangent(function, embeds):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(embeds, embeds.flip(-1)))).tangent


TRANSFORMS = {
    "forward-mode": with_a_tangent,
    "torch.func": lambda function, embeds: torch.func.vjp(function, embeds),
    "torch.jit.trace": lambda function, embeds: torch.jit.trace(function, embeds),
}


@pytest.mark.parametrize("name", ["llama", "mamba2"])
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_forward_is_refused_and_the_state_goes_on(name, transform):
    model = copy.deepcopy(tiny(name)).requires_grad_(False)  # or torch traces nothing
    state, embeds = cachekit.prefill(model, tokens(1, 20)), model.get_input_embeddings()(tokens(1, 1)[0])
    for call in (
        lambda own: model(inputs_embeds=own[None], cache=state.cache),
        lambda own: state.step(inputs_embeds=own),
    ):
        with pytest.raises(cachekit.CacheError, match=transform):
            TRANSFORMS[transform](call, embeds)
    state.step([5])
    assert_right(model, state)


def test_the_patch_leaves_forward_mode_derivatives_to_transformers():
    model, found = tiny("llama"), []

    def logits(embeds):
        options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(inputs_embeds=embeds, **options).logits)

    for context in (nullcontext, cachekit.patch):
        with context(), sdpa_kernel(SDPBackend.MATH):
            found.append(with_a_tangent(logits, model.get_input_embeddings()(tokens(1, 20))))
    assert torch.equal(*found) and found[0].any()
