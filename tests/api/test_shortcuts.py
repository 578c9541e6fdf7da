"""The quick processors and draw against transformers' and torch's, bit for bit."""

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from cachekit.engine import shortcuts
from tests.helpers import LOGITS, as_stock, tiny, tokens


def cases(request):
    """Scores from bfloat16 have many ties."""
    for seed in range(10 * request.config.option.examples):
        torch.manual_seed(seed)
        scores = torch.randn(3, [1, 7, 300, 5000][seed % 4]) * [0, 0.1, 1, 5, 30][seed % 5]
        scores = scores.bfloat16().float() if seed % 3 else scores
        scores[1, torch.rand(scores.shape[1]) < 0.9] = -torch.inf
        scores[2, 0] = [0, torch.nan, torch.inf, 0, 0, 0, 0][seed % 7]
        yield scores


@pytest.mark.parametrize("least", [1, 3])
@pytest.mark.parametrize(
    ("kind", "value"), [*((TopKLogitsWarper, k) for k in (1, 50)), *((TopPLogitsWarper, p) for p in (0, 0.3, 0.9, 1))]
)
def test_a_filter_keeps_the_same_tokens(request, monkeypatch, kind, value, least):
    rule = kind(value, min_tokens_to_keep=least)
    for scores in cases(request):
        found = shortcuts.processed([rule], None, scores)
        torch.testing.assert_close(found, rule(None, scores), rtol=0, atol=0, equal_nan=True)
    monkeypatch.setattr(kind, "__call__", None)  # only ties need it
    assert shortcuts.processed([rule], None, torch.arange(99.0)[None]).isfinite().sum() >= least


@pytest.mark.parametrize("ignored", [None, 3, torch.tensor([0, 9, 4])], ids=str)
def test_a_penalty_and_a_temperature_give_the_same_scores(request, ignored):
    rules = [RepetitionPenaltyLogitsProcessor(1.3, ignored), TemperatureLogitsWarper(0.7)]
    for scores in cases(request):
        history, given = torch.randint(scores.shape[1] + 2, (3, 9)), scores.clone()
        found, expected = shortcuts.processed(rules, history, scores), rules[1](history, rules[0](history, given))
        torch.testing.assert_close((found, scores), (expected, given), rtol=0, atol=0, equal_nan=True)


def test_a_draw_gives_the_same_tokens_and_leaves_the_same_state(request):
    for scores in cases(request):
        found = []
        for draw in (shortcuts.drawn, lambda own: torch.multinomial(own, 1)):
            torch.manual_seed(0)
            try:
                found.append((draw(scores.softmax(-1)).tolist(), float(torch.rand(1))))
            except RuntimeError as error:
                found.append(str(error))
        assert found[0] == found[1]


@pytest.mark.parametrize("keeps_scores", [False, True])
def test_patched_generate_takes_them(monkeypatch, keeps_scores):
    results, draws, uniform = [], [], shortcuts._uniform
    shortcuts._draws_by_inversion()
    monkeypatch.setattr(shortcuts, "_uniform", lambda *args: draws.append(1) or uniform(*args))
    options = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2, "output_scores": keeps_scores, **LOGITS}
    as_stock(lambda: results.append(tiny("llama").generate(tokens(2, 9), max_new_tokens=5, **options)) or results[-1])
    assert len(draws) == (0 if keeps_scores else 5)
    assert {type(own) for own in (results[1].sequences, *(results[1].scores or ()))} == {torch.Tensor}
