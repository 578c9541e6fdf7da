"""A stop that falls inside an accepted draft of one row. The oracle is the same call without drafts."""

import copy

import pytest
import torch

import cachekit
from tests.batching.helpers import words
from tests.helpers import MEMORY, assert_right, close, greedy, served, tiny, tokens

IDS = tokens(1, 14)


def twin(model):
    """A draft model that is always right."""
    model = copy.deepcopy(model)
    model.generation_config.update(num_assistant_tokens=9, assistant_confidence_threshold=0.0)
    return model


class Collecting(list):
    def put(self, ids):
        self += ids.flatten().tolist()

    def end(self):
        self.append("end")


@pytest.mark.parametrize("name", ["llama", "mistral", "falcon_h1", "deepseek_v32"])
def test_a_criterion_is_asked_once_a_token_and_all_results_end_at_its_stop(name):
    model, asked, streamer = tiny(name), [], Collecting()

    def third(ids, scores, **kwargs):
        asked.append((ids.shape[1], len(scores)))
        return torch.tensor([len(asked) == 3])

    options = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True, "streamer": streamer}
    with served():
        result = model.generate(IDS, assistant_model=twin(model), stopping_criteria=[third], max_length=30, **options)
    expected = greedy(model, IDS, 3)
    assert result.sequences.tolist() == expected.tolist() and streamer == [*expected[0].tolist(), "end"]
    assert asked == [(15, 1), (16, 2), (17, 3)] and len(result.scores) == len(result["logits"]) == 3
    assert result.cache.get_seq_length() == 16
    assert_right(model, cachekit.prefill(model, greedy(model, expected, 1), cache=result.cache))


@pytest.mark.parametrize("memory", ["growing", "packed"])
def test_a_stop_string_inside_a_looked_up_draft(memory):
    def counting(ids, scores):
        return scores + 1000 * (torch.arange(scores.shape[1]) == ids[0, -1] + 1)

    model, ids = tiny("llama"), torch.tensor([[*range(10, 25), 10, 11]])
    options = {"stop_strings": "w13.w14.", "tokenizer": words(), "logits_processor": [counting], "max_new_tokens": 12}
    with served():
        found = model.generate(ids, prompt_lookup_num_tokens=8, **options, **MEMORY[memory])
    from_state = cachekit.prefill(model, ids, **MEMORY[memory]).generate(prompt_lookup_num_tokens=8, **options)
    assert found[0, 17:].tolist() == from_state[0, 17:].tolist() == [12, 13, 14]


def test_the_store_gets_only_the_tokens_that_were_returned():
    model, store = tiny("falcon_h1"), cachekit.PrefixCache(1e8)
    ends = [lambda ids, *args, **kwargs: torch.tensor([ids.shape[1] == 18])]
    with served(prefix_cache=store) as patch:
        found = model.generate(IDS, assistant_model=twin(model), stopping_criteria=ends, max_length=30)
        later = model.generate(found, max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
    assert found.shape[1] == 18 and patch.calls[-1].reused == 17
    close(later.logits[0], model(found, use_cache=False).logits[:, -1])
