"""Real weights, from the hub."""

import wave

import pytest
import torch
import transformers

import cachekit
from tests.helpers import SMOL, close, forwards, oracle, served

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("options", [{"do_sample": False}, {"do_sample": True}, {"num_beams": 3, "do_sample": False}])
def test_a_pipeline_gives_stocks_text_from_one_prefill(options):
    pipe = transformers.pipeline("text-generation", "distilbert/distilgpt2")
    torch.manual_seed(0)
    expected = pipe("The capital of France is", max_new_tokens=8, **options)
    torch.manual_seed(0)
    with cachekit.patch(prefix_cache=(store := cachekit.PrefixCache(10**8))), forwards(pipe.model) as seen:
        assert pipe("The capital of France is", max_new_tokens=8, **options) == expected
    assert store.misses == 1 and {rows for rows, count in seen if count > 1} == {1}


def test_real_weights_under_a_window():
    config = transformers.MistralConfig.from_pretrained(SMOL, sliding_window=16, model_type="mistral")
    model = transformers.MistralForCausalLM.from_pretrained(SMOL, config=config, dtype=torch.float32)
    text = "The lighthouse keeper counted the ships that passed in the night, and wrote each one down. " * 2
    state = cachekit.prefill(model, **transformers.AutoTokenizer.from_pretrained(SMOL)(text, return_tensors="pt"))
    list(cachekit.decode(state, max_new_tokens=12))
    assert {layer.window for layer in state.cache.plan.layers} == {16}
    close(state.logits, oracle(model, state.tokens))


def decoded(model, inputs, **options):
    list(cachekit.decode(state := cachekit.prefill(model, **inputs, **options), max_new_tokens=30))
    return state.tokens


PACKED = {"cache_implementation": "quantized", "cache_config": {"nbits": 8, "q_group_size": 4, "residual_length": 2}}


def test_t5_translates_as_stock_does():
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    texts = [
        f"translate English to German: {text}" for text in ("The house is small.", "I would like a cup of tea now.")
    ]
    inputs = tokenizer(texts, return_tensors="pt", padding=True)
    expected, beams = (model.generate(**inputs, max_new_tokens=30, num_beams=count) for count in (1, 3))
    assert tokenizer.decode(expected[0], skip_special_tokens=True) == "Das Haus ist klein."
    for options in ({}, {"cache_implementation": "static"}, PACKED):
        assert torch.equal(decoded(model, inputs, **options), expected)
        with served():
            assert torch.equal(model.generate(**inputs, max_new_tokens=30, num_beams=3, **options), beams)


def test_whisper_transcribes_as_stock_does():
    processor = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    with wave.open("tests/fixtures/speech.wav") as file:  # spoken by the eSpeak NG synthesizer
        audio = torch.frombuffer(bytearray(file.readframes(10**6)), dtype=torch.int16) / 2**15
    inputs = processor(audio.numpy(), sampling_rate=16000, return_tensors="pt")

    def text(ids):
        return processor.decode(ids[0], skip_special_tokens=True)

    expected = text(model.generate(**inputs, language="en"))
    assert "this is a test" in expected.lower()
    start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    start = torch.tensor([processor.tokenizer.convert_tokens_to_ids(start)])
    assert text(decoded(model, inputs, decoder_input_ids=start)) == expected
    with served():
        assert text(model.generate(**inputs, language="en", **PACKED)) == expected
    words = {"language": "en", "return_token_timestamps": True}
    times = model.generate(**inputs, **words)["token_timestamps"]
    with served():
        assert model.generate(**inputs, **words)["token_timestamps"].equal(times) and times.max() > 0


def test_per_token_tells_the_rounding_of_bfloat16_from_a_false_word():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16)
    layer, vector = model.model.layers[15], torch.linspace(-1, 1, model.config.hidden_size).bfloat16()

    def at_the_last_token(module, args, output):
        output[:, -1] += 5 * vector

    with layer.register_forward_hook(lambda module, args, output: output + vector), cachekit.per_token(model):
        pass
    with layer.register_forward_hook(at_the_last_token), pytest.raises(cachekit.CacheError, match="does not hold"):
        cachekit.per_token(model)
