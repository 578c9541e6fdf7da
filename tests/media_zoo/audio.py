"""Decoder-only models that read audio."""

import torch

from tests.media_zoo.recipe import Inline, every, noise

OPEN, CLOSE, AUDIO = 125, 126, 127
BINS = 8
MEL = {"num_mel_bins": BINS, "num_hidden_layers": 2}
WHISPER = {"num_mel_bins": BINS, "max_source_positions": 16}  # a window of 32 frames
STACKED = {"intermediate_size": 256}  # the projector takes this for the width of four frames side by side
# Both make one position of four samples.
CONVS = {"conv_dim": [16, 16], "conv_kernel": [2, 2], "conv_stride": [2, 2], "num_conv_pos_embeddings": 4}
WAVE_TOKENIZER = {"num_filters": 4, "downsampling_ratios": [2, 2], "depths": [1, 1, 1], "vae_std": 0.0}  # no noise


def bare(count):
    return lambda model: [AUDIO] * count


def marked(count):
    return lambda model: [OPEN, *[AUDIO] * count, CLOSE]


def clips(rows, *shape):
    return torch.stack([noise(item, *shape) for item in every(rows)])


def mask(rows, length, used=None):
    return (torch.arange(length) < (used or length)).long().repeat(len(every(rows)), 1)


def mels(frames, used=None, mask_name="input_features_mask"):
    """`[clips, bins, frames]`, as Whisper's feature extractor makes them: padded to a whole window."""
    return lambda model, rows: {"input_features": clips(rows, BINS, frames), mask_name: mask(rows, frames, used)}


def frames(count, used=None):
    """`[clips, frames, bins]`."""
    return lambda model, rows: {
        "input_features": clips(rows, count, BINS),
        "input_features_mask": mask(rows, count, used),
    }


def samples(model, rows):
    return {"input_values": clips(rows, 1, 24), "padding_mask": mask(rows, 24)}


def granite(encoder, width):
    """Two windows of 15 frames give three tokens each. The mask counts tokens, not frames."""
    return Inline(
        fields={
            "encoder_config": {"input_dim": BINS, "hidden_dim": 64, "context_size": 8, "max_pos_emb": 16} | encoder,
            "projector_config": {"encoder_hidden_size": width, "num_hidden_layers": 2},
            "audio_token_index": AUDIO,
            "has_lora_adapter": False,
            "window_size": 15,
        },
        tokens=bare(6),
        media=lambda model, rows: {"input_features": clips(rows, 28, BINS), "input_features_mask": mask(rows, 6) > 0},
    )


def phi4(model, rows):
    count = len(every(rows))
    inputs = {"audio_input_features": clips(rows, 48, BINS), "audio_embed_sizes": torch.full((count,), 6)}
    return inputs | ({"audio_attention_mask": mask(rows, 48) > 0} if count > 1 else {})


def thinker(audio, vision, **fields):
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 3, 3]}
    return {
        "audio_config": {"num_mel_bins": BINS, "output_dim": 64} | audio,
        "vision_config": {"depth": 1, "patch_size": 4, "out_hidden_size": 64} | vision,
        "text_config": {"rope_parameters": rope, "sliding_window": None},  # Qwen3's cache would slide, but not its mask
        "audio_start_token_id": OPEN,
        "vision_start_token_id": 122,
        **fields,
    }


TOKEN = {"audio_token_id": AUDIO}
MARKERS = TOKEN | {"audio_bos_token_id": OPEN, "audio_eos_token_id": CLOSE}

RECIPES = {
    "qwen2_audio": Inline(
        fields={"audio_config": WHISPER, "audio_token_index": AUDIO},
        tokens=marked(6),
        media=mels(32, 24, "feature_attention_mask"),
    ),
    "voxtral": Inline(
        fields=TOKEN | {"audio_config": WHISPER | STACKED},
        tokens=lambda model: [OPEN, *[AUDIO] * 4],
        media=lambda model, rows: {"input_features": clips(rows, BINS, 32)},
    ),
    "granite_speech": granite({}, 64),
    "granite_speech_plus": granite({"cat_hidden_layers": [1]}, 128),
    "audioflamingo3": Inline(fields=TOKEN | {"audio_config": WHISPER}, tokens=bare(6), media=mels(32, 24)),
    "musicflamingo": Inline(fields=MARKERS | {"audio_config": WHISPER}, tokens=marked(6), media=mels(32, 24)),
    "fun_asr_nano": Inline(
        fields=TOKEN
        | {
            "audio_config": {"num_mel_bins": 4, "num_stacked_frames": 2, "num_timestamp_prediction_layers": 1},
            "adaptor_config": {"projector_hidden_size": 32, "intermediate_size": 16},
        },
        tokens=bare(6),
        media=frames(6),
    ),
    "glmasr": Inline(fields=TOKEN | {"audio_config": MEL | STACKED}, tokens=marked(5), media=mels(48, 40)),
    "moss_transcribe_diarize": Inline(
        fields=TOKEN | {"audio_config": WHISPER},
        tokens=bare(3),
        media=lambda model, rows: mels(32, 24)(model, rows) | {"padding_mask": mask(rows, 24)},
    ),
    "omniasr": Inline(fields=TOKEN | {"audio_config": CONVS}, tokens=bare(6), media=samples),
    "qwen3_asr": Inline(
        fields=TOKEN
        | {
            "audio_config": {
                "num_mel_bins": BINS,
                "output_dim": 64,
                "downsample_hidden_size": 8,
                "num_key_value_heads": 4,
            },
            "timestamp_token_id": 124,
        },
        tokens=marked(6),
        media=mels(100, 48),
    ),
    "nemo_speechlm": Inline(
        fields=TOKEN
        | {
            "audio_config": {
                "asr_config": MEL,
                "diarization_config": {"audio_config": MEL, "head_config": {"audio_hidden_size": 64}},
            },
            "word_timestamp_config": {"blank_token_id": 0},
        },
        tokens=bare(6),
        media=frames(48, 45),
    ),
    "vibevoice_asr": Inline(
        fields=MARKERS
        | {"acoustic_tokenizer_encoder_config": WAVE_TOKENIZER, "semantic_tokenizer_encoder_config": WAVE_TOKENIZER},
        tokens=marked(6),
        media=samples,
    ),
    "phi4_multimodal": Inline(
        fields={
            "audio_config": TOKEN
            | {
                "input_size": BINS,
                "num_blocks": 2,
                "ext_pw_out_channel": 64,
                "depthwise_separable_out_channel": 64,
                "nemo_conv_channels": 16,
            },
            "vision_config": {"image_size": 16, "crop_size": 16, "patch_size": 4, "image_token_id": 124},
        },
        tokens=bare(6),
        media=phi4,
    ),
    "qwen2_5_omni_thinker": Inline(
        fields=thinker(
            {"n_window": 8},
            {"fullatt_block_indexes": [0]},
            audio_token_index=AUDIO,
            audio_end_token_id=CLOSE,
            image_token_index=123,
            video_token_index=124,
        ),
        tokens=marked(6),
        media=mels(32, 24, "feature_attention_mask"),
    ),
    "qwen3_omni_moe_thinker": Inline(
        fields=thinker(
            {"downsample_hidden_size": 8},
            {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
            audio_token_id=AUDIO,
            image_token_id=123,
            video_token_id=124,
        ),
        tokens=marked(6),
        media=mels(48, mask_name="feature_attention_mask"),
    ),
}
UNBUILT = {}
