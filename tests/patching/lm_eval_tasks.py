"""lm-eval's `hf` model against ours, on local tasks. It takes minutes, so name this file to run it."""

import json
import random
import subprocess
import sys
import time

import lm_eval
import pytest
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

import cachekit.lm_eval  # noqa: F401
from tests.helpers import SMOL, close

PLACES = {
    "France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Japan": "Tokyo", "Egypt": "Cairo", "Peru": "Lima",
    "Kenya": "Nairobi", "Norway": "Oslo", "Cuba": "Havana", "Greece": "Athens", "Ghana": "Accra", "Nepal": "Kathmandu",
    "Chile": "Santiago", "Poland": "Warsaw", "Canada": "Ottawa", "Turkey": "Ankara", "Morocco": "Rabat",
    "Australia": "Canberra", "Brazil": "Brasilia", "Nigeria": "Abuja", "Vietnam": "Hanoi", "Ireland": "Dublin",
    "Switzerland": "Bern", "Pakistan": "Islamabad", "Senegal": "Dakar",
}  # fmt: skip


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    """Five fixed shots and 20 questions, each with four choices of several tokens."""
    folder, rng, rows = tmp_path_factory.mktemp("tasks"), random.Random(0), []
    for country, city in PLACES.items():
        cities = sorted({city, *rng.sample([other for other in PLACES.values() if other != city], 3)})
        question = f"Question: Which city is the capital of {country}?\nAnswer:"
        rows.append({"question": question, "choices": [f"It is {own}." for own in cities], "label": cities.index(city)})
    for name, own in {"train": rows[:5], "test": rows[5:]}.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, own)))
    task = {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {name: str(folder / f"{name}.jsonl") for name in ("train", "test")}},
        "test_split": "test",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n"},
        "num_fewshot": 5,
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "capitals.yaml").write_text(json.dumps(task))
    return folder


def both(name=SMOL, **options):
    return [
        get_model(own)(pretrained=name, device="cpu", dtype="float32", batch_size=8, **options)
        for own in ("hf", "cachekit")
    ]


def test_multiple_choice_has_hfs_accuracy_and_log_probabilities(tasks):
    """With -s it prints the times. Those are of the whole evaluation, but for loading the model."""
    manager, found = TaskManager(include_path=str(tasks), include_defaults=False), []
    for model in both():
        began = time.perf_counter()
        results = lm_eval.simple_evaluate(model, tasks=["capitals"], task_manager=manager, bootstrap_iters=0)
        scores = [[own[0] for own in sample["filtered_resps"]] for sample in results["samples"]["capitals"]]
        found.append((results["results"]["capitals"]["acc,none"], torch.tensor(scores), time.perf_counter() - began))
    (accuracy, expected, slow), (ours, scores, fast) = found
    print(f"accuracy {accuracy} and {ours}; hf {slow:.1f} s, cachekit {fast:.1f} s, speedup {slow / fast:.1f}")
    assert ours == accuracy > 0.25
    close(scores, expected)


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-t5/t5-small"])
def test_generation_perplexity_and_cut_contexts_are_hfs(name):
    texts = ["translate English to German: The house is small. " * 5, "One, two, three,"]
    asked = {
        "generate_until": [
            (text, {"until": until, "max_gen_toks": 8}) for text in texts for until in (["e"], ["\n\n"])
        ],
        "loglikelihood": [(text, " and so on") for text in texts],
        "loglikelihood_rolling": [(texts[0],)],
    }
    models = both(name, max_length=32)
    for kind, arguments in asked.items():
        theirs, ours = (getattr(model, kind)([Instance(kind, {}, own, 0) for own in arguments]) for model in models)
        if kind == "generate_until":
            assert ours == theirs
        else:
            close(torch.tensor(ours), torch.tensor(theirs))


def varied_requests(count):
    """Many prompts end in the beginning of a stop sequence. Few sets of options, so that requests share batches."""
    rng = random.Random(0)
    texts = [
        "Question: Which city is the capital of {0}?\nAnswer:",
        "Q: What is {2} plus {2}?\nA: {3}\n\nQ: Where is {1}?\n",
        "def population_of_{0}(year={2}):\n",
        "import {0}\n\n\ndef f(x):\n    return x + {2}\n",
        "translate English to German: {1} is the largest city of {0}.",
        "{1}, {0}, {2}, {3},",
        "Cities:\n- {1}\n- São Paulo 🙂\n",
        "summarize: {1} lies in {0}. It has {2} bridges. " * 3,
    ]
    stops = [[], ["\n\n"], ["\n"], ["\nclass", "\ndef", "\n#", "\nif", "\nprint"], ["Q:", "."], [", ", "e"], ". T"]
    limits = [{"max_gen_toks": 5}, {"max_gen_toks": 10}, {"max_gen_toks": 7, "repetition_penalty": 1.3}]
    asked = []
    for number in range(count):
        text = rng.choice(texts).format(*rng.choice(list(PLACES.items())), number, 2 * number)
        limit = {"max_length": 28} if len(text) < 45 and number % 3 == 0 else rng.choice(limits)
        asked.append(Instance("generate_until", {}, (text, {"until": rng.choice(stops), **limit}), 0))
    return asked


@pytest.mark.parametrize(("name", "count"), [(SMOL, 200), ("google-t5/t5-small", 40)])
def test_varied_prompts_and_stop_lists_get_the_replies_of_hf_at_its_default_batch_size(name, count):
    models = [get_model(own)(pretrained=name, device="cpu", dtype="float32") for own in ("hf", "cachekit")]
    theirs, ours = (model.generate_until(varied_requests(count), disable_tqdm=True) for model in models)
    assert ours == theirs and len(set(ours)) > count // 4


def test_a_quantized_cache_shows_in_the_scores():
    model, request = transformers.AutoModelForCausalLM.from_pretrained(SMOL), ("One, two. " * 50, "Three, four.")
    models = [get_model("cachekit")(pretrained=model, cache_bits=bits) for bits in (None, 2)]
    exact, packed = (own.loglikelihood([Instance("loglikelihood", {}, request, 0)])[0][0] for own in models)
    assert 0 < abs(exact - packed) < 3


def test_the_command_line(tasks):
    options = f"--model cachekit --model_args pretrained={SMOL} --device cpu --tasks capitals --limit 2 --include_path"
    done = subprocess.run(
        [sys.executable, "-m", "cachekit.lm_eval", *options.split(), tasks], capture_output=True, text=True
    )
    assert done.returncode == 0 and "|capitals|" in done.stdout.replace(" ", ""), done.stderr
