"""Models with an encoder, and those whose own `generate` makes the prompt."""

from types import SimpleNamespace

import torch
from torch import nn
from transformers import GenerationMixin

from tests import zoo
from tests.media_zoo.audio import CONVS, WAVE_TOKENIZER
from tests.media_zoo.recipe import Encoded, noise
from tests.zoo import IMAGE_TOKEN, VOCAB

SOURCE = 14
FRAMES = 64  # for models that write one token for each frame of audio, and stop where it ends
BOS, EOS, OPEN, CLOSE = 1, 2, 125, 126
VISION = {"image_size": 16, "patch_size": 4, "num_hidden_layers": 2}
SCORING = ("q", "k", "query", "key")  # these stay large, so that attention tells positions apart


def enliven(model):
    """With the zoo's weights most of these decoders repeat one token, which would hide a mixed-up cache."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear) or name.rpartition(".")[2].removesuffix("_proj") in SCORING:
            continue
        if id(module.weight) in tables:  # a tied head favours the last token; this one shuns it
            table = module.weight / module.weight.std()
            module.weight = nn.Parameter(noise(0, *table.shape) / 5 - table / 20)
        elif module.out_features != VOCAB:  # large weights drown the embeddings
            module.weight *= min(1, 0.6 * module.in_features**-0.5 / module.weight.std())
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.weight /= module.weight.std() * getattr(module, "embed_scale", 1)


def encoded(*, adjust=None, **settings):
    """An `Encoded` recipe with the adjustments that all of them need."""

    def prepare(model):
        enliven(model)
        for module in model.modules():  # some hand generation to an inner model, which must not stop early either
            if isinstance(module, GenerationMixin):
                module.generation_config = model.generation_config
        if adjust:
            adjust(model)

    return Encoded(adjust=prepare, **settings)


def valid(seeds, short, length, left=False):
    """A padding mask. A short last row loses 5 of every 14 positions."""
    mask = torch.ones(len(seeds), length, dtype=torch.long)
    if short:
        mask[-1, length - length * 5 // SOURCE :] = 0
    return mask.flip(1) if left else mask


def noises(seeds, *shape):
    return torch.stack([noise(seed, *shape) for seed in seeds])


def words(seeds, short, length=SOURCE, *, start=(), end=(), pad=0, left=False):
    """A tokenizer's output: `length` random ids between the given ones."""
    lines = []
    for seed, kept in zip(seeds, valid(seeds, short, length).sum(1).tolist(), strict=True):
        ids = torch.randint(3, 100, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
        lines.append([*start, *ids[:kept], *end])
    width = len(start) + length + len(end)

    def fill(line, value):
        return [value] * (width - len(line)) + line if left else line + [value] * (width - len(line))

    return {
        "input_ids": torch.tensor([fill(line, pad) for line in lines]),
        "attention_mask": torch.tensor([fill([1] * len(line), 0) for line in lines]),
    }


def sentence(model, seeds, short):
    return words(seeds, short, SOURCE - 1, end=[EOS])


def seq2seq(**fields):
    return encoded(fields={"is_decoder": False} | fields, inputs=sentence)


def generation(**settings):
    """Adds what a checkpoint has in its generation config."""

    def adjust(model):
        for name, value in settings.items():
            setattr(model.generation_config, name, value)

    return adjust


def prompted(inputs):
    """The processor adds a decoder prompt that names the language and the task."""
    return lambda model, seeds, short: (
        inputs(model, seeds, short) | {"decoder_input_ids": torch.tensor([[BOS, 101, 102]] * len(seeds))}
    )


def spectrogram(length, bins=8):
    def inputs(model, seeds, short):
        mask = valid(seeds, short, length)
        return {"input_features": noises(seeds, length, bins) * mask[..., None], "attention_mask": mask}

    return inputs


def waveform(length):
    def inputs(model, seeds, short):
        mask = valid(seeds, short, length)
        return {"input_values": noises(seeds, length) * mask, "attention_mask": mask}

    return inputs


def pixels(model, seeds, short, size=16):
    return {"pixel_values": noises(seeds, 3, size, size)}


def patches(model, seeds, short):
    """Each patch starts with its row and column, counted from 1; padding is all zeros."""
    mask = valid(seeds, short, SOURCE).float()
    places = torch.cartesian_prod(torch.arange(1.0, 6), torch.arange(1.0, 4))[:SOURCE].expand(len(seeds), -1, -1)
    flat = torch.cat([places, noises(seeds, SOURCE, 12)], -1)
    return {"flattened_patches": flat * mask[..., None], "attention_mask": mask}


def whisper(model, seeds, short):
    mask = valid(seeds, short, 2 * model.config.max_source_positions)
    return {"input_features": noises(seeds, 8, mask.shape[1]) * mask[:, None], "attention_mask": mask}


def captioned(model, seeds, short):
    """The encoder's own prompt holds the image."""
    if model.config.model_type == "florence2":  # one token for the pooled image, and one for each patch
        start = [IMAGE_TOKEN] * 5 + [BOS]
    else:
        start = [BOS, OPEN, *[IMAGE_TOKEN] * 4, CLOSE]
    return words(seeds, short, 7, start=start, end=[EOS]) | pixels(model, seeds, short)


def udop(model, seeds, short):
    inputs = sentence(model, seeds, short)
    corners = noises(seeds, SOURCE, 2).sigmoid() * 0.9
    boxes = torch.cat([corners, corners + 0.1], -1) * inputs["attention_mask"][..., None]
    return inputs | {"bbox": boxes} | pixels(model, seeds, short)


def blip(model, seeds, short):
    """`generate` drops the last column, which it takes for the separator, so prompts cannot be padded."""
    return words(seeds, False, 4, start=[BOS], end=[CLOSE]) | pixels(model, seeds, short)


def blip2(model, seeds, short, frames=1):
    """The processor puts the query tokens before the text, and so before its padding."""
    text = words(seeds, short, 9, start=[BOS], left=True)
    queries = torch.ones(len(seeds), frames * model.config.num_query_tokens, dtype=torch.long)
    return {
        "input_ids": torch.cat([queries * IMAGE_TOKEN, text["input_ids"]], 1),
        "attention_mask": torch.cat([queries, text["attention_mask"]], 1),
        **pixels(model, seeds, short),
    }


def instructblip(model, seeds, short, frames=1):
    question = {f"qformer_{name}": value for name, value in words(seeds, short, 9, start=[BOS], end=[EOS]).items()}
    return blip2(model, seeds, short, frames) | question


def instructblipvideo(model, seeds, short):
    return instructblip(model, seeds, short, frames=4) | {"pixel_values": noises(seeds, 4, 3, 16, 16)}


def kosmos(seeds, short, left):
    inputs = words(seeds, short, 7, start=[BOS, OPEN, *[IMAGE_TOKEN] * 4, CLOSE], left=left)
    return inputs | {"image_embeds_position_mask": (inputs["input_ids"] == IMAGE_TOKEN).long()}


def kosmos2(model, seeds, short):
    return kosmos(seeds, short, left=True) | pixels(model, seeds, short)


def kosmos2_5(model, seeds, short):
    """The processor marks the image at fixed columns, so it can pad only on the right."""
    inputs = kosmos(seeds, short, left=False)
    inputs["image_embeds_position_mask"][:, [1, 6]] = -1
    sizes = {"width": torch.full((len(seeds),), 6), "height": torch.full((len(seeds),), 10)}
    return inputs | sizes | {"flattened_patches": patches(model, seeds, short)["flattened_patches"]}


def git(model, seeds, short):
    return words(seeds, short, 6, start=[BOS], left=True) | pixels(model, seeds, short)


def evolla(model, seeds, short):
    """Only the protein is padded: with a padded prompt, stock `generate` fails at the first cached step."""
    protein = {f"protein_{name}": value for name, value in sentence(model, seeds, short).items()}
    return words(seeds, False, 9, start=[BOS]) | protein


def open_gates(model):
    """They start at zero, which hides the protein."""
    for name, tensor in model.named_parameters():
        if name.endswith(("gate_attention", "gate_ffw")):
            tensor.fill_(1.0)


def dia(model, seeds, short):
    """The second channel runs one step behind the first, so it starts with one more BOS."""
    bos, pad = model.config.decoder_config.bos_token_id, model.config.decoder_config.pad_token_id
    return words(seeds, short) | {
        "decoder_input_ids": torch.tensor([[[bos, bos], [pad, bos]]] * len(seeds)),
        "decoder_attention_mask": torch.ones(len(seeds), 2, dtype=torch.long),
    }


def kyutai(model, seeds, short):
    """The first position hears nothing. The processor makes no ids; with these two the first logits hear a frame."""
    mask = valid(seeds, short, FRAMES * model.config.frame_size)
    values = noises(seeds, 1, mask.shape[1]) * mask[:, None]
    return {"input_values": values, "padding_mask": mask, "input_ids": torch.tensor([[BOS, 3]] * len(seeds))}


def fill_codebooks(model):
    """They start at zero, which gives every sound the same code."""
    for name, tensor in model.named_buffers():
        if name.endswith("embed_sum"):
            tensor.copy_(nn.functional.normalize(noise(7, *tensor.shape)))
    model.generation_config.audio_window_size = 1  # encode frame by frame, with the codec's own caches


def voxtral_realtime(model, seeds, short):
    """Every row has the same prompt. Short audio is padded with silence, and has no mask."""
    length = FRAMES * model.config.audio_length_per_tok
    ids = torch.tensor([[BOS] + [OPEN] * 5] * len(seeds))
    features = noises(seeds, 8, length) * valid(seeds, short, length)[:, None]
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "input_features": features, "num_delay_tokens": 2}


def vibevoice(model, seeds, short):
    """A voice sample, then the script, then the marker that starts the speech."""
    start = [OPEN, *[model.config.audio_token_id] * 4, CLOSE]
    voice = {"input_values": noises(seeds, 1, 16), "padding_mask": valid(seeds, False, 16)}
    return words(seeds, short, 7, start=start, end=[OPEN], left=True) | voice


class Scheduler:
    """Stands in for one from diffusers. It drops the random start and moves little, so that runs agree."""

    timesteps = torch.tensor([1, 0])

    def set_timesteps(self, num_inference_steps):
        pass

    def step(self, predicted, timestep, sample):
        return SimpleNamespace(prev_sample=torch.ones_like(sample) if timestep else sample + predicted / 10)


T5 = {"decoder_start_token_id": 0, "relative_attention_num_buckets": 8, "relative_attention_max_distance": 32}
BERT = {"is_decoder": True, "add_cross_attention": True}
JOINED = {"decoder_start_token_id": BOS, "pad_token_id": 0}
CONFORMER = {"num_mel_bins": 8, "subsampling_conv_channels": 8, "num_hidden_layers": 2, "num_key_value_heads": 4}
BLIP2 = {"vision_config": VISION, "qformer_config": {"encoder_hidden_size": 64}, "num_query_tokens": 4}
KOSMOS = {"text_config": {"embed_dim": 64, "layers": 4}, "latent_query_num": 4}
SEAMLESS = encoded(
    inputs=lambda model, seeds, short: sentence(model, seeds, short) | {"tgt_lang": "eng"},
    adjust=generation(text_decoder_lang_to_code_id={"eng": 101}),
)
PLAIN = "bart blenderbot blenderbot-small m2m_100 marian mbart mvp pegasus plbart prophetnet"

RECIPES = {
    **{name: seq2seq() for name in PLAIN.split()},
    **{name: seq2seq(**T5) for name in ("t5", "mt5", "umt5")},
    "bigbird_pegasus": seq2seq(block_size=1, num_random_blocks=1),  # with larger blocks it drops sparse attention
    "encoder-decoder": encoded(fields=JOINED | {"encoder": {"is_decoder": False}, "decoder": BERT}, inputs=sentence),
    "fsmt": seq2seq(src_vocab_size=VOCAB, tgt_vocab_size=VOCAB, num_beams=1),
    "led": seq2seq(attention_window=4, max_encoder_position_embeddings=64),
    "longt5": seq2seq(**T5, local_radius=3, global_block_size=4, encoder_attention_type="transient-global"),
    "nllb-moe": seq2seq(encoder_sparse_step=2, decoder_sparse_step=2),
    "pegasus_x": seq2seq(block_size=4, num_global_tokens=2),
    "switch_transformers": seq2seq(**T5, num_sparse_encoder_layers=2, num_sparse_decoder_layers=2),
    "seamless_m4t": SEAMLESS,
    "seamless_m4t_v2": SEAMLESS,
    "t5gemma": encoded(fields={"encoder": {"is_decoder": False}}, inputs=sentence),
    # Speech
    "whisper": encoded(inputs=whisper),
    "canary": encoded(fields={"encoder_config": CONFORMER}, inputs=prompted(spectrogram(8 * SOURCE))),
    "cohere_asr": encoded(fields={"encoder_config": CONFORMER}, inputs=prompted(spectrogram(8 * SOURCE))),
    "cohere_asr_v2": encoded(
        fields={
            "encoder_config": CONFORMER,
            "alignment_head_config": {"word_timestamp_layer": 0, "word_boundary_layer": 1},
        },
        inputs=prompted(spectrogram(8 * SOURCE)),
    ),
    "moonshine": encoded(
        fields={
            f"{side}_num_{part}": 4 for side in ("encoder", "decoder") for part in ("hidden_layers", "attention_heads")
        },
        inputs=waveform(6000),
    ),
    "moonshine_streaming": encoded(
        fields={
            "encoder_config": {"sliding_windows": [[4, 2], [4, 0]] * 2},
            "decoder_start_token_id": BOS,
            "num_key_value_heads": 4,
        },
        inputs=waveform(320 * SOURCE),
    ),
    "speech-encoder-decoder": encoded(fields=JOINED | {"encoder": CONVS, "decoder": BERT}, inputs=waveform(4 * SOURCE)),
    "speech_to_text": encoded(
        fields={"input_feat_per_channel": 8, "conv_channels": 32}, inputs=spectrogram(4 * SOURCE)
    ),
    "speecht5": encoded(fields=CONVS, inputs=waveform(4 * SOURCE)),
    "pop2piano": encoded(
        fields=T5 | {"is_decoder": False, "composer_vocab_size": 1},
        inputs=spectrogram(SOURCE, bins=64),
        adjust=generation(composer_to_feature_token={"composer1": 101}),
    ),
    # Images
    "t5gemma2": encoded(
        fields={
            "encoder": {
                "vision_config": VISION,
                "mm_tokens_per_image": 4,
                "boi_token_index": OPEN,
                "eoi_token_index": CLOSE,
                "image_token_index": IMAGE_TOKEN,
            },
            "eoi_token_index": CLOSE,
            "image_token_index": IMAGE_TOKEN,
        },
        inputs=captioned,
    ),
    "florence2": encoded(
        fields={
            "vision_config": {
                "depths": [1, 1],
                "patch_size": [7, 3],
                "patch_stride": [4, 2],
                "patch_padding": [3, 1],
                "patch_prenorm": [False, True],
                "embed_dim": [16, 32],
                "num_heads": [2, 4],
                "num_groups": [2, 4],
                "projection_dim": 64,
            },
            "text_config": {"is_decoder": False},
            "image_token_id": IMAGE_TOKEN,
        },
        inputs=captioned,
    ),
    "pix2struct": encoded(fields={"text_config": T5, "vision_config": {"patch_embed_hidden_size": 12}}, inputs=patches),
    "pp_formulanet": encoded(
        fields={
            "vision_config": {
                "image_size": 64,
                "patch_size": 4,
                "num_hidden_layers": 2,
                "global_attn_indexes": [1],
                "mlp_dim": 96,
                "output_channels": 16,
                "post_conv_in_channels": 16,
                "post_conv_mid_channels": 16,
                "post_conv_out_channels": 32,
                "decoder_hidden_size": 64,
            }
        },
        inputs=lambda model, seeds, short: pixels(model, seeds, short, size=64),
    ),
    "udop": encoded(
        fields={"decoder_start_token_id": 0, "is_decoder": False, "image_size": 16, "patch_size": 8}, inputs=udop
    ),
    "vision-encoder-decoder": encoded(fields=JOINED | {"encoder": VISION, "decoder": BERT}, inputs=pixels),
    # Decoders that make their own prompt, or read their media as they go
    "blip": encoded(fields={"vision_config": VISION, "text_config": {"sep_token_id": CLOSE}}, inputs=blip),
    "blip-2": encoded(fields=BLIP2 | {"image_token_index": IMAGE_TOKEN}, inputs=blip2),
    "instructblip": encoded(fields=BLIP2 | {"image_token_index": IMAGE_TOKEN}, inputs=instructblip),
    "instructblipvideo": encoded(
        fields=BLIP2 | {"video_token_index": IMAGE_TOKEN, "num_query_tokens": 2}, inputs=instructblipvideo
    ),
    "kosmos-2": encoded(fields=KOSMOS | {"vision_config": VISION}, inputs=kosmos2),
    "kosmos-2.5": encoded(fields=KOSMOS | {"vision_config": {"patch_embed_hidden_size": 12}}, inputs=kosmos2_5),
    "git": encoded(fields={"vision_config": VISION | {"patch_size": 8}}, inputs=git),
    "evolla": encoded(
        fields={
            "protein_encoder_config": {"is_decoder": False, "num_hidden_layers": 2},
            "aligner_num_add_layers": 2,
            "resampler_depth": 1,
            "resampler_dim_head": 8,
            "resampler_num_latents": 4,
        },
        inputs=evolla,
        adjust=open_gates,
    ),
    "dia": encoded(fields=zoo.SPECIAL["dia"][1], inputs=dia),
    "kyutai_speech_to_text": encoded(
        fields=zoo.SPECIAL["kyutai_speech_to_text"][1], inputs=kyutai, adjust=fill_codebooks
    ),
    "voxtral_realtime": encoded(fields={"audio_config": {"num_mel_bins": 8}}, inputs=voxtral_realtime),
    "vibevoice": encoded(
        fields={
            "audio_config": WAVE_TOKENIZER,
            "semantic_model_config": WAVE_TOKENIZER,
            "audio_bos_token_id": OPEN,
            "audio_eos_token_id": CLOSE,
            "audio_token_id": 127,
        },
        inputs=vibevoice,
        # Its loop allows only the audio ids and EOS. With these suppressed, every step makes a frame of speech.
        adjust=generation(noise_scheduler=Scheduler(), suppress_tokens=[EOS, OPEN, CLOSE]),
    ),
}
UNBUILT = {
    "diffusion_gemma": "it denoises blocks of tokens in its own loop, without GenerationMixin",
    **dict.fromkeys(["pi0", "pi05"], "it predicts robot actions and has no generate"),
    **{name: f"{name}_thinker covers its text" for name in ("qwen2_5_omni", "qwen3_omni_moe")},
}
