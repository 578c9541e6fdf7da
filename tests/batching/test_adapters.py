"""A LoRA adapter for each request, and for each row of `generate`."""

import copy
from functools import partial

import peft
import pytest
import torch

import cachekit
from cachekit import CacheError
from tests import media_zoo
from tests.graphs.conftest import device  # noqa: F401
from tests.helpers import FIVE, as_stock, close, fed, forwards, left_padded, tiny, tokens
from tests.shallow import shallow

pytestmark = pytest.mark.filterwarnings("error:cachekit", "error:The model's")
NAMES = ["first", "second", "__base__", "second"]
PROMPT = tokens(1, 20)[0].tolist()


def adapted(base=None, **options):
    """The two adapters differ in their ranks and their layers."""
    torch.manual_seed(0)
    options |= {"init_lora_weights": False}
    first = peft.LoraConfig(**{"target_modules": "all-linear", "r": 2} | options)
    model = peft.get_peft_model(copy.deepcopy(base or shallow("llama")), first, "first")
    model.add_adapter("second", peft.LoraConfig(**{"target_modules": ["v_proj"], "r": 4} | options))
    for name, weight in model.named_parameters():
        if "modules_to_save" in name:
            weight.data += torch.randn_like(weight)
    return model.eval()


def assert_under(model, name, request, prompt=PROMPT):
    model = copy.deepcopy(model)
    model.base_model.disable_adapter_layers() if name == "__base__" else model.set_adapter(name)
    assert request.error is None
    logits = model(input_ids=torch.tensor([prompt + request.tokens[:-1]]), use_cache=False).logits[0, len(prompt) - 1 :]
    close(torch.tensor(request.logprobs), logits.log_softmax(1)[range(len(logits)), request.tokens])


def batcher_for(model, **options):
    return cachekit.Batcher(model, max_new_tokens=5, eos_token_id=None, **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"target_modules": ["embed_tokens", "v_proj"]}],
)
def test_requests_with_different_adapters_share_replayed_steps(options):
    batcher = batcher_for(model := adapted(**options))
    requests = [batcher.add(PROMPT, adapter=name, logprobs=0) for name in NAMES]
    batcher.run()
    for name, request in zip(NAMES, requests, strict=True):
        assert_under(model, name, request)
    assert batcher.scheduler.engine.tally.replayed == 4 and model.active_adapter == "first"


def test_rows_change_their_adapters_in_one_graph_of_a_device(device):  # noqa: F811
    batcher = batcher_for(model := adapted())
    for names in (NAMES, NAMES[::-1]):
        requests = [batcher.add(PROMPT, adapter=name, logprobs=0) for name in names]
        batcher.run()
        for name, request in zip(names, requests, strict=True):
            assert_under(model, name, request)
    assert device.captures == 1 and device.replays > 4


def test_prefixes_are_shared_only_within_an_adapter():
    model, store = adapted(), cachekit.PrefixCache(10**8)
    for computed in (3 * 20, 0):
        batcher = batcher_for(model, prefix_cache=store)
        with forwards(model.get_base_model()) as seen:
            requests = [batcher.add(PROMPT, adapter=name, logprobs=0) for name in NAMES]
            batcher.run()
        assert fed(seen) == computed + 4 * 4
        for name, request in zip(NAMES, requests, strict=True):
            assert_under(model, name, request)


def test_a_request_keeps_the_adapter_that_was_active_at_its_add():
    batcher, requests = batcher_for(model := adapted(), prefix_cache=cachekit.PrefixCache(10**8)), []
    for name in NAMES[:2] * 2:
        model.set_adapter(name)
        requests.append(batcher.add(PROMPT, logprobs=0))
        if len(requests) > 1:
            batcher.step()
    with model.disable_adapter():
        requests.append(batcher.add(PROMPT, logprobs=0))
    batcher.run()
    for name, request in zip([*NAMES[:2] * 2, "__base__"], requests, strict=True):
        assert_under(model, name, request)


def test_adapters_on_experts_take_turns():
    model = adapted(tiny("qwen3_moe"), target_modules=["v_proj"])
    model.add_adapter("third", peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"]))
    for name, weight in model.named_parameters():
        weight.data += torch.randn_like(weight) * ("lora_B.third" in name)
    batcher = batcher_for(model.eval())
    requests = {name: batcher.add(PROMPT, adapter=name, logprobs=0) for name in ("third", "second")}
    batcher.run()
    for name, request in requests.items():
        assert_under(model, name, request)


def test_an_encoder_runs_under_the_requests_adapter():
    model = adapted(media_zoo.tiny_model("t5"), target_modules=["v"])
    batcher = batcher_for(model)
    requests = [batcher.add(PROMPT, adapter=name, logprobs=0) for name in NAMES[:2]]
    batcher.run()
    for name, request in zip(NAMES, requests, strict=False):
        model.set_adapter(name)
        ids = torch.tensor([[model.generation_config.decoder_start_token_id, *request.tokens[:-1]]])
        logits = model(input_ids=torch.tensor([PROMPT]), decoder_input_ids=ids).logits[0]
        close(torch.tensor(request.logprobs), logits.log_softmax(1)[range(5), request.tokens])


def test_trainable_tokens_are_never_those_of_another_adapter():
    model = adapted(trainable_token_indices=PROMPT[:3], task_type="CAUSAL_LM")
    with pytest.raises(CacheError, match="trainable tokens"):
        batcher_for(model).add(PROMPT, adapter="second")
    call = as_stock(partial(model.generate, input_ids=torch.tensor([PROMPT]), adapter_names=["second"], **FIVE))
    assert "trainable tokens" in call.reason


def test_an_adapter_that_cannot_serve_is_refused():
    model = adapted()
    for given, prompt, name, cause in [
        (shallow("llama"), PROMPT, "first", "no LoRA adapter"),
        (model, PROMPT, "third", "no adapter 'third'"),
        (model, PROMPT, ["first"], "name of one adapter"),
        (model, cachekit.prefill(model, [PROMPT]), "second", "not made under"),
    ]:
        with pytest.raises(CacheError, match=cause):
            batcher_for(given).add(prompt, adapter=name)
    batcher = batcher_for(model)
    gone, kept = (batcher.add(PROMPT, adapter=name, logprobs=0) for name in ("second", "first"))
    model.delete_adapter("second")
    batcher.run()
    assert "no adapter 'second'" in str(gone.error)
    assert_under(model, "first", kept)
    model.merge_adapter()
    with pytest.raises(CacheError, match="merged"):
        batcher_for(model).add(PROMPT, adapter="__base__")


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"output_hidden_states": True}])
def test_adapter_names_are_served(options):
    model, ids, mask = adapted(task_type="CAUSAL_LM"), tokens(1, 30).repeat(4, 1), left_padded(30, 0, 0, 4, 0)
    for names, equal_rows in ((NAMES, 1), (["first"] * 4, 2)):
        call = as_stock(
            partial(model.generate, input_ids=ids, attention_mask=mask, adapter_names=names, **FIVE, **options)
        )
        assert call.replayed == 4 and call.reused == 30 * equal_rows * ("output_hidden_states" not in options)
    assert not as_stock(lambda: model.generate(input_ids=ids[:1], **FIVE)).reused
