"""GRPO's rollouts under the patch. TRL is no dependency of the tests, so this file runs only when it is named."""

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl

import cachekit
from tests import zoo
from tests.batching.helpers import logprobs
from tests.helpers import LOGITS, close

STEPS, GROUP = 3, 2
# Of two lengths, so that one is padded. Every step takes both, so a store is offered prompts from before the update.
PROMPTS = [" ".join(map(str, words)) for words in (range(10, 30), range(40, 54))]
PROMPT_TOKENS = sum(len(prompt.split()) for prompt in PROMPTS)


def tokenizer():
    names = ["<pad>", "<unk>", "<end>", *map(str, range(3, zoo.VOCAB))]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({name: i for i, name in enumerate(names)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def reward(completion_ids, **unused):
    return [float(sum(ids)) for ids in completion_ids]


def grpo(folder, lora, name="llama", **options):
    """With TRL's default of activation checkpointing, but in float32, so that logits can be compared."""
    settings = trl.GRPOConfig(
        output_dir=str(folder),
        max_steps=STEPS,
        learning_rate=1e-2,
        num_generations=GROUP,
        per_device_train_batch_size=GROUP * len(PROMPTS),
        max_completion_length=6,
        shuffle_dataset=False,
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        **options,
    )
    return trl.GRPOTrainer(
        zoo.tiny_model(name),
        reward,
        settings,
        train_dataset=datasets.Dataset.from_dict({"prompt": PROMPTS}),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"]) if lora else None,
    )


@pytest.mark.parametrize("stored", [False, True], ids=["no-store", "store"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_rollouts_are_served_and_equal_stocks_after_each_update(tmp_path, lora, stored):
    trainer, store = grpo(tmp_path, lora), cachekit.PrefixCache(1e8) if stored else None
    model, rollouts = trainer.model, []

    def both_ways(**inputs):
        # Looked up on each call, as a method that was bound before the patch is stock's.
        with torch.random.fork_rng():
            expected = type(model).generate(model, **inputs, **LOGITS)
        with cachekit.patch(prefix_cache=store) as patch:
            found = type(model).generate(model, **inputs, **LOGITS)
        rollouts.append((found, expected, patch.calls[-1]))
        return found.sequences

    model.generate = both_ways
    with torch.enable_grad():
        trainer.train()

    assert len(rollouts) == STEPS
    for found, expected, _ in rollouts:
        assert found.sequences.tolist() == expected.sequences.tolist()
        close(torch.stack(found.logits), torch.stack(expected.logits))
    # Each update moved the logits by enough that keys from before it would have shown.
    first = torch.stack([expected.logits[0] for _, expected, _ in rollouts])
    assert first.diff(dim=0).abs().amax((1, 2)).min() > 0.01
    for *_, call in rollouts:
        assert call.served, call.reason
        assert (call.prompt_tokens, call.computed) == (GROUP * PROMPT_TOKENS, PROMPT_TOKENS)


@pytest.mark.parametrize(("name", "lora"), [("llama", False), ("llama", True), ("qwen3_5_text", False)])
def test_rollouts_through_continuous_batching_follow_each_update(tmp_path, name, lora):
    batching = {"transformers_continuous_batching_config": {"return_logprobs": True}}
    trainer, rollouts = grpo(tmp_path, lora, name, use_transformers_continuous_batching=True, **batching), []
    model, original = trainer.model, trainer.model.generate_batch

    def checked(*args, **kwargs):
        results = original(*args, **kwargs)
        for own in results.values():
            close(torch.tensor(own.logprobs), logprobs(model, own.prompt_ids, own.generated_tokens))
        rollouts.append({tuple(own.generated_tokens) for own in results.values()})
        return results

    model.generate_batch = checked
    with torch.enable_grad(), cachekit.patch(prefix_cache=cachekit.PrefixCache(1e8), strict=True) as patch:
        trainer.train()
    assert [len(replies) for replies in rollouts] == [GROUP * len(PROMPTS)] * STEPS
    assert [call.computed for call in patch.calls] == [PROMPT_TOKENS] * STEPS
