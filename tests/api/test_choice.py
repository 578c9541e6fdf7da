"""Every logits processor and stopping criterion that transformers exports, in a compiled `decode`."""

import inspect
from functools import cache

import pytest
import torch
import transformers
from transformers import CompileConfig, GenerationConfig, generation

import cachekit
from cachekit import CacheError
from cachekit.engine.rules import IN_GRAPH, OUTSIDE
from cachekit.engine.sampler import Sampler
from cachekit.graphs.settings import Compiling
from tests.helpers import SMOL, Counting, tiny, tokens

IDS = tokens(2, 9)
WHISPER = GenerationConfig(no_timestamps_token_id=100, eos_token_id=90, max_initial_timestamp_index=5)
ARGUMENTS = {
    "AlternatingCodebooksLogitsProcessor": lambda: (9, 10, 40),
    "ClassifierFreeGuidanceLogitsProcessor": None,  # takes twice as many rows of scores as of tokens
    "ConfidenceCriteria": None,  # reads the scores that only assisted generation collects
    "EncoderNoRepeatNGramLogitsProcessor": lambda: (1, IDS),
    "EncoderRepetitionPenaltyLogitsProcessor": lambda: (3.0, IDS),
    "EosTokenCriteria": lambda: (list(range(10)),),
    "EpsilonLogitsWarper": lambda: (0.03,),
    "EtaLogitsWarper": lambda: (0.5,),
    "ExponentialDecayLengthPenalty": lambda: ((2, 2.0), 7, 9),
    "ForcedBOSTokenLogitsProcessor": lambda: (7,),
    "ForcedEOSTokenLogitsProcessor": lambda: (12, 7),
    "InfNanRemoveLogitsProcessor": tuple,
    "LinearTemperatureScheduleLogitsProcessor": None,  # takes a denoising step
    "LogitNormalization": tuple,
    "MaxLengthCriteria": lambda: (13,),
    "MaxTimeCriteria": lambda: (1e6,),
    "MinLengthLogitsProcessor": lambda: (12, list(range(60))),
    "MinNewTokensLengthLogitsProcessor": lambda: (9, 3, list(range(60))),
    "MinPLogitsWarper": lambda: (0.4,),
    "NoBadWordsLogitsProcessor": lambda: ([[token] for token in range(60)],),
    "NoRepeatNGramLogitsProcessor": lambda: (1,),
    "PrefixConstrainedLogitsProcessor": lambda: (lambda row, ids: [4, 5, len(ids)], 1),
    "RepetitionPenaltyLogitsProcessor": lambda: (3.0,),
    "SequenceBiasLogitsProcessor": lambda: ([[[7], 5.0]],),
    "StopStringCriteria": lambda: (tokenizer(), ["a", "B"]),
    "SuppressTokensAtBeginLogitsProcessor": lambda: (range(100), 9),
    "SuppressTokensLogitsProcessor": lambda: (range(60),),
    "SynthIDTextWatermarkLogitsProcessor": lambda: (3, [1, 2, 3], 64, 0, 16, torch.device("cpu")),
    "TemperatureLogitsWarper": lambda: (0.3,),
    "TopHLogitsWarper": lambda: (0.4,),
    "TopKLogitsWarper": lambda: (3,),
    "TopPLogitsWarper": lambda: (0.4,),
    "TypicalLogitsWarper": lambda: (0.3,),
    "UnbatchedClassifierFreeGuidanceLogitsProcessor": lambda: (2.0, tiny("llama")),
    "WatermarkLogitsProcessor": lambda: (128, "cpu"),
    "WhisperTimeStampLogitsProcessor": lambda: (WHISPER, 9),
}


@cache
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


def chosen(name, compiling):
    """Tokens and stops over six steps, from a chooser with this one rule."""
    rule = getattr(generation, name)(*ARGUMENTS[name]())
    processors, criteria = ([], [rule]) if isinstance(rule, generation.StoppingCriteria) else ([rule], [])
    random = torch.Generator().manual_seed(0)
    choose = Sampler(processors, criteria, True, random, 0, compiling)
    history, finished, record = IDS.clone(), torch.zeros(2, dtype=torch.bool), []
    for _ in range(6):
        history, finished, _, spent = choose(history, 2 * torch.randn(2, 128, generator=random), finished)
        record.append((history.tolist(), finished.tolist(), spent))
    return record


def test_every_exported_class_is_listed():
    bases = generation.LogitsProcessor, generation.StoppingCriteria
    exported = {
        name
        for name in dir(generation)
        if inspect.isclass(cls := getattr(generation, name, None)) and issubclass(cls, bases) and cls not in bases
    }
    assert exported <= IN_GRAPH | OUTSIDE.keys() == ARGUMENTS.keys() and not IN_GRAPH & OUTSIDE.keys()


@pytest.mark.slow
@pytest.mark.filterwarnings("error:cachekit")
@pytest.mark.parametrize("name", [name for name, arguments in ARGUMENTS.items() if arguments])
def test_each_gives_the_same_result_in_or_beside_one_graph(name):
    compiler = Counting()
    compiler.config.fullgraph = name in IN_GRAPH
    assert chosen(name, Compiling(True, compiler.config)) == chosen(name, Compiling(False))
    assert (len(compiler.graphs), compiler.runs) == (1, 6)
    if name in OUTSIDE:
        with pytest.raises(CacheError, match=f"{name} cannot join the graph"):
            chosen(name, Compiling(True, CompileConfig(fullgraph=True)))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:cachekit")
def test_compiled_sampling_gives_generates_tokens_and_later_prompts_compile_nothing():
    model, compiler = tiny("mistral"), Counting()
    options = {"do_sample": True, "top_p": 0.8, "repetition_penalty": 1.3, "max_new_tokens": 9, "eos_token_id": 7}
    for ids in (tokens(2, 9), tokens(2, 30)):
        torch.manual_seed(0)
        expected = model.generate(ids, **options)
        torch.manual_seed(0)
        list(cachekit.decode(state := cachekit.prefill(model, ids, compile_config=compiler.config), **options))
        assert torch.equal(state.tokens, expected) and len(compiler.graphs) == 2


def test_scores_that_ban_everything_are_refused():
    with pytest.raises(CacheError, match="all -inf"):
        next(cachekit.decode(cachekit.prefill(tiny("llama"), IDS), do_sample=True, suppress_tokens=list(range(128))))
