"""Under the bare line, a call goes on from an earlier call's whole prompt or reply."""

import gc
import time
from unittest import mock

import pytest
import torch

import cachekit
from cachekit.memory import allocation
from cachekit.model import identity
from cachekit.store import conversations
from cachekit.store.conversations import CONVERSATIONS
from tests import zoo
from tests.helpers import LOGITS, close, logits_along, lora, main_kinds, served, set_up, tiny, tokens

OPTIONS = {"max_new_tokens": 6, "eos_token_id": None}
PROMPT, MORE = tokens(1, 50), tokens(1, 7, 1)


def then(ids, more=MORE):
    return torch.cat([ids, more], 1)


def reused(patch, model, ids, **options):
    """Checks the logits too."""
    found = model.generate(ids, attention_mask=torch.ones_like(ids), **OPTIONS | LOGITS | options)
    logits = torch.cat(found.logits)
    close(logits, logits_along(model, found.sequences[0, :-1], ids.shape[1] - 1, logits))
    return patch.calls[-1].reused


@pytest.mark.slow
@main_kinds
def test_reuse_ends_at_the_reply_the_prompt_or_just_before_its_end(kind, monkeypatch):
    monkeypatch.setattr(conversations, "_LEAST_WHERE_QUICK", conversations.LEAST_TOKENS)
    model, memory, _ = set_up(kind)
    with served(prefix_cache=True) as patch:
        whole = model.generate(PROMPT, **OPTIONS, **memory)
        counts = [reused(patch, model, then(whole[:, :length]), **memory) for length in (56, 53, 45, 41)]
    assert counts[:2] == [55, 50] and counts[3] == 0
    assert counts[2] == 42 or kind[1] != "growing" or kind[0] == "stock"


def test_a_repeated_call_gives_the_same_bits_and_computes_no_prompt():
    with served() as patch:
        first, second = (tiny("llama").generate(PROMPT, **OPTIONS, **LOGITS) for _ in range(2))
    assert torch.equal(torch.cat(first.logits), torch.cat(second.logits)) and patch.calls[1].computed == 0


def test_a_mixture_of_experts_is_kept_only_from_more_tokens():
    model = zoo.tiny_model("mixtral", max_position_embeddings=512)
    with served() as patch:
        counts = [reused(patch, model, then(model.generate(ids, **OPTIONS))) for ids in (PROMPT, tokens(1, 260, 2))]
    assert counts == [0, 265]


@pytest.mark.parametrize(
    "case",
    ["off", "short", "rows", "beams", "samples", "training", "hook", "cache", "unpatched", "packed", "other memory"],
)
def test_nothing_goes_on_from(case):
    model, ids = zoo.tiny_model("llama"), {"short": PROMPT[:, :20], "rows": PROMPT.repeat(2, 1)}.get(case, PROMPT)
    options = {
        "beams": {"num_beams": 2},
        "samples": {"do_sample": True, "num_return_sequences": 2},
        "cache": {"cache": cachekit.prepare_cache(model)},
        "packed": {"cache_implementation": "quantized"},
        "other memory": {"cache_implementation": "quantized"},
    }.get(case, {})
    model.train(case == "training")
    hook = model.lm_head.register_forward_hook(lambda *args: None) if case == "hook" else None
    with cachekit.patch(prefix_cache={"off": False, "other memory": True}.get(case)) as patch:
        with cachekit.patch() if case == "unpatched" else torch.no_grad():
            model.generate(ids, **OPTIONS, **options)
        assert bool(CONVERSATIONS.nbytes) == (case == "other memory")
        model.eval()
        if hook:
            hook.remove()
        assert reused(patch, model, then(ids[:1])) == 0 and patch.calls[-1].served


def edit(model):
    """No counter and no sample shows this."""
    model.model.layers[0].self_attn.k_proj.weight.data[5:] *= -1


def test_a_model_that_changes_between_calls_or_during_one_reuses_nothing():
    model = zoo.tiny_model("llama")
    with served() as patch:
        model.generate(PROMPT, **OPTIONS)
        edit(model)
        assert reused(patch, model, PROMPT[:, :45]) == 0 and len(CONVERSATIONS._kept) == 1

    def editing(history, scores):
        if history.shape[1] == 52:
            edit(model)
        return scores

    def hooking_for_a_step(history, scores, hooks=[]):  # noqa: B006
        if history.shape[1] == 51:
            hooks.append(model.model.embed_tokens.register_forward_hook(lambda module, args, output: -output))
        elif hooks:
            hooks.pop().remove()
        return scores

    for processor in (editing, hooking_for_a_step):
        with served() as patch:
            whole = model.generate(PROMPT, **OPTIONS, logits_processor=[processor])
            assert reused(patch, model, then(whole)) == 0


def test_another_adapter_or_autocast_reuses_nothing():
    model = lora()
    with served() as patch:
        model.generate(PROMPT, **OPTIONS)
        assert reused(patch, model, then(PROMPT)) == 50
        model.set_adapter("b")
        assert reused(patch, model, then(PROMPT)) == 0
        with torch.autocast("cpu"):
            model.generate(then(PROMPT), **OPTIONS)
        assert patch.calls[-1].reused == 0


def test_a_call_reads_the_weights_once_and_a_short_one_never():
    with served(), mock.patch.object(identity, "digests", wraps=identity.digests) as reads:

        def count(ids):
            reads.reset_mock()
            tiny("llama").generate(ids, **OPTIONS)
            return sum(len(call.args[0]) > 5 for call in reads.call_args_list)

        assert [count(PROMPT), count(then(PROMPT)), count(MORE)] == [1, 1, 0]


def test_it_lets_go_when_the_model_ends_and_when_idle(monkeypatch):
    with served():
        zoo.tiny_model("llama").generate(PROMPT, **OPTIONS)
        gc.collect()
        assert not CONVERSATIONS.nbytes
        monkeypatch.setattr(conversations, "IDLE_SECONDS", 0.5)
        tiny("llama").generate(PROMPT, **OPTIONS)
        assert CONVERSATIONS.nbytes
        deadline = time.monotonic() + 30
        while CONVERSATIONS.nbytes and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not CONVERSATIONS.nbytes


@pytest.mark.parametrize("files", [("memory.max", "anon"), ("memory/memory.limit_in_bytes", "total_rss"), None])
def test_it_holds_no_more_than_its_limit_or_a_tenth_of_a_containers_room(files, monkeypatch, tmp_path):
    model = tiny("llama")
    with served() as patch:
        model.generate(PROMPT, **OPTIONS)
        room = int(2.5 * CONVERSATIONS.nbytes)
        if files:
            (path := tmp_path / files[0]).parent.mkdir(exist_ok=True)
            path.write_text(f"{9 * room + 1000}\n")
            path.with_name("memory.stat").write_text(f"file 5\n{files[1]} 1000\n")
            monkeypatch.setattr(allocation, "_CGROUPS", tmp_path)
        else:
            monkeypatch.setattr(conversations, "MOST_BYTES", room)
        for seed in range(2, 6):
            model.generate(tokens(1, 50, seed), **OPTIONS)
        assert CONVERSATIONS.nbytes <= room
        assert [reused(patch, model, then(tokens(1, 50, seed))) for seed in (5, 2)] == [50, 0]
