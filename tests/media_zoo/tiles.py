"""Vision models that take images as `[..., channels, height, width]`."""

from unittest import mock

import torch
from torch.nn.functional import one_hot
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, CLIPVisionConfig, ConvNextConfig, Mistral4Config
from transformers.models.mllama import processing_mllama

from tests import zoo
from tests.media_zoo.recipe import Inline, every, noise
from tests.zoo import FULL, IMAGE_TOKEN, SLIDING

VIDEO_TOKEN, BEGIN, END, BREAK, TILE, WHOLE, AUDIO_TOKEN = range(120, 127)
CODES = range(100, 116)  # for models that turn an image into ids of their own vocabulary
ONE, TWO, FOUR = ([IMAGE_TOKEN] * count for count in (1, 2, 4))
MARKED = [BEGIN, *FOUR, END]

VISION = {"image_size": 16, "patch_size": 8, "num_hidden_layers": 2}  # 2 x 2 patches
FINE = VISION | {"patch_size": 4}  # 4 x 4 patches, for models that merge them
SAM = FINE | {"output_channels": 16, "mlp_dim": 96, "window_size": 2, "global_attn_indexes": [1]}
VQ = {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1, "latent_channels": 32}
ANYRES = {"image_grid_pinpoints": [[16, 16]]}
# Stand-ins for timm's towers. A tower only makes embeddings, so the decoder and its cache are the real ones.
CONVNET = {"patch_size": 8, "num_stages": 1, "hidden_sizes": [64], "depths": [1], "hidden_size": 64}
VIT = VISION | {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}


def recipe(tokens, media, *, vision=VISION, types=Inline.types, adjust=None, token="image_token_id", **fields):
    """`token` names the config field for the placeholder. Other keywords are config fields."""
    fields |= ({"vision_config": vision} if vision else {}) | ({token: IMAGE_TOKEN} if token else {})
    return Inline(fields=fields, tokens=lambda model: list(tokens), media=media, types=types, adjust=adjust)


def indexed(*args, **kwargs):
    """For configs that store the placeholder as `image_token_index`."""
    return recipe(*args, token="image_token_index", **kwargs)


def images(items, *lead, size=(16, 16)):
    """`[items, *lead, 3, *size]`"""
    shape = (*lead, 3, *size)
    return torch.stack([noise(item, *shape) for item in items]) if items else torch.zeros(0, *shape)


def by_row(rows, *lead):
    """`[rows, most items, *lead, 3, 16, 16]`, filled up with blank images."""
    return pad_sequence([images(row, *lead) for row in rows], batch_first=True)


def present(rows):
    """Which entries of `by_row` hold an item."""
    return pad_sequence([torch.ones(len(row), dtype=torch.long) for row in rows], batch_first=True)


def each(rows, value):
    return torch.tensor([value] * len(every(rows)))


def tiled(count, name="pixel_values"):
    """The tiles of all images follow each other on the first axis."""
    return lambda model, rows: {name: images(every(rows), count).flatten(0, 1)}


pixels = tiled(1)


def sized(*size):
    return lambda model, rows: {"pixel_values": images(every(rows), size=size), "image_sizes": each(rows, size)}


def anyres(model, rows):
    """Each image is an overview and one tile."""
    return {"pixel_values": images(every(rows), 2), "image_sizes": each(rows, [16, 16])}


def clips(model, rows):
    return {"pixel_values_videos": images(every(rows), 2)}


def masked_rows(count):
    """Each row has its own tiles, `count` for an image, and a mask over their pixels."""

    def media(model, rows):
        mask = present(rows).repeat_interleave(count, 1)[..., None, None].repeat(1, 1, 16, 16)
        return {"pixel_values": by_row(rows, count).flatten(1, 2), "pixel_attention_mask": mask}

    return media


def with_crops(model, rows):
    """An overview of each image, and two crops of it in another input."""
    views = images(every(rows), 3)
    return {
        "pixel_values": views[:, 0].contiguous(),
        "pixel_values_local": views[:, 1:].flatten(0, 1),
        "num_local_patches": each(rows, 2),
    }


def aria(model, rows):
    return pixels(model, rows) | {"pixel_mask": torch.ones(len(every(rows)), 16, 16, dtype=torch.bool)}


def deepseek_hybrid(model, rows):
    return pixels(model, rows) | {"high_res_pixel_values": images(every(rows), size=(32, 32))}


def fuyu(model, rows):
    return {"image_patches": torch.cat([noise(item, 4, 3 * 8 * 8) for item in every(rows)])}


def granite_docling(model, rows):
    return {"pixel_values": by_row(rows), "pixel_attention_mask": present(rows).bool()}


def mllama(model, rows):
    """Each image fills two of four tiles."""
    mask = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0]])[present(rows)]  # a blank image counts as one tile
    values = by_row(rows, 4) * mask[..., None, None, None]
    return {"pixel_values": values, "aspect_ratio_ids": 2 * present(rows), "aspect_ratio_mask": mask}


def nemotron(model, rows):
    values = torch.cat([noise(item, 16, 3 * 4 * 4) for item in every(rows)])
    return {"pixel_values": values, "image_grid_hw": each(rows, [4, 4])}


def onevision(model, rows):
    """As for a flat list of images, each of which is tiled. Nested lists would give it two lengths of item."""
    return anyres(model, rows) | {"batch_num_images": each(rows, 1)}


def unlimited_ocr(model, rows):
    """Its processor leaves the counts as lists."""
    items = every(rows)
    return with_crops(model, rows) | {"num_local_patches": [2 for _ in items], "patches_grid": [[2, 1] for _ in items]}


def image_types(model, ids):
    return {"token_type_ids": (ids == IMAGE_TOKEN).long()}


def prefix_types(model, ids):
    """All of PaliGemma's prompt is prefix, with two-way attention. Its processor always adds labels."""
    return {"token_type_ids": torch.zeros_like(ids), "labels": torch.full_like(ids, -100)}


def idefics_types(model, ids):
    """A token sees the last image that stands at or before it."""
    if (ids == IMAGE_TOKEN).any():
        return {"image_attention_mask": one_hot((ids == IMAGE_TOKEN).cumsum(1))[..., 1:].contiguous()}
    blank = torch.zeros(len(ids), 1, 3, 16, 16)  # the model refuses to run without an image
    return {"image_attention_mask": torch.zeros(*ids.shape, 1, dtype=torch.bool), "pixel_values": blank}


def mllama_types(model, ids):
    if not (ids == IMAGE_TOKEN).any():
        return {}
    spans = [processing_mllama.get_cross_attention_token_mask(row, IMAGE_TOKEN) for row in ids.tolist()]
    tiles = [[2] * len(row) for row in spans]
    mask = processing_mllama.convert_sparse_cross_attention_mask_to_dense(spans, tiles, 4, ids.shape[1])
    return {"cross_attention_mask": torch.from_numpy(mask)}


def open_gates(model):
    """Mllama's gates start at zero, where an image has no effect."""
    for name, tensor in model.named_parameters():
        if name.endswith(("cross_attn_attn_gate", "cross_attn_mlp_gate")):
            tensor.fill_(1.0)


def one_query(model):
    """DeepSeek-OCR 2 has a query for each patch, and its code fixes their number at 144 for small images."""
    queries = model.model.vision_tower.query_768_resolution
    queries.weight, queries.num_embeddings = torch.nn.Parameter(queries.weight[:1].clone()), 1


def gemma3n(window, seed):
    """Its config admits only timm's tower, so the stand-in is put in while the model is built."""

    def from_config(config):
        return AutoModel.from_config(ConvNextConfig(**CONVNET) if config.model_type == "gemma3n_vision" else config)

    fields = {
        "text_config": {"vocab_size_per_layer_input": END},
        "vision_config": {"vocab_offset": END, "vocab_size": AUDIO_TOKEN - END},
        "audio_config": {"vocab_offset": AUDIO_TOKEN, "vocab_size": 2, "conf_num_hidden_layers": 1},
        "vision_soft_tokens_per_image": 4,
        "boi_token_id": BEGIN,
        "eoi_token_id": END,
        "image_token_id": IMAGE_TOKEN,
        "audio_token_id": AUDIO_TOKEN,
    }
    with mock.patch("transformers.models.gemma3n.modeling_gemma3n.AutoModel", from_config=from_config):
        return zoo._build("Gemma3nForConditionalGeneration", "gemma3n", window, seed, fields)


def mistral4(window, seed):
    """The mapping names a bare decoder, which reads images only as the text model of Mistral 3."""
    fields = PIXTRAL.fields | {"text_config": Mistral4Config(**zoo._fields(Mistral4Config, window, {}))}
    return zoo._build("Mistral3ForConditionalGeneration", "mistral3", window, seed, fields)


IDEFICS3 = recipe([BEGIN, TILE, *ONE, BEGIN, TILE, *ONE, BREAK, BEGIN, WHOLE, *ONE, BEGIN], masked_rows(3))
PIXTRAL = indexed([*TWO, BREAK, *TWO, END], sized(16, 16), vision=FINE)
INTERNVL = recipe([BEGIN, *ONE * 3, END], tiled(3), vision=VISION | {"image_size": [16, 16], "patch_size": [8, 8]})
OCR_SAM = SAM | {"downsample_channels": [32, 64]}

RECIPES = {
    "apertus1p5": recipe(
        [BEGIN, WHOLE, *TWO, BREAK, *TWO, END],
        sized(4, 4),
        vision=VQ | {"codebook_size": len(CODES), "embed_dim": 8, "resolution": 4, "attn_resolutions": [2]},
        text_config={"output_vocab_size": CODES.start},
        audio_config={"num_filters": 4, "upsampling_ratios": [2, 2], "codebook_size": 4, "codebook_dim": 64},
        image_token_offset=CODES.start,
        audio_token_offset=CODES.stop,
        audio_token_id=AUDIO_TOKEN,
    ),
    "aria": indexed(MARKED, aria, projector_patch_to_query_dict={4: 4}),
    "aya_vision": indexed([BEGIN, TILE, *ONE, TILE, *ONE, WHOLE, *ONE, END], tiled(3)),
    "chameleon": recipe(
        MARKED,
        lambda model, rows: {"pixel_values": images(every(rows), size=(4, 4))},
        vision=None,
        token=None,
        vq_config=VQ | {"num_embeddings": len(CODES), "embed_dim": 8, "resolution": 4},
        vocabulary_map={"<image>": IMAGE_TOKEN} | {f"IMGIMG{n}Z": code for n, code in enumerate(CODES)},
    ),
    "cohere2_vision": recipe([BEGIN, *[*ONE, BREAK] * 3, END], tiled(3), alignment_intermediate_size=96),
    "deepseek_ocr2": recipe(
        FOUR,
        with_crops,
        vision={"sam_config": OCR_SAM},
        text_config={"mlp_layer_types": ["dense"] + ["sparse"] * 3, "num_experts_per_tok": 2},
        adjust=one_query,
    ),
    "deepseek_vl": recipe(FOUR, pixels),
    "deepseek_vl_hybrid": recipe(FOUR, deepseek_hybrid, high_res_vision_config=SAM | {"image_size": 32}),
    "emu3": recipe(
        [BEGIN, WHOLE, *ONE * 6, BREAK, END],  # the model puts an end of line in every third placeholder
        sized(4, 4),
        vision=None,
        token=None,
        vq_config=VQ | {"codebook_size": len(CODES), "attn_resolutions": [1], "hidden_size": 32},
        vocabulary_map={"<image>": IMAGE_TOKEN, "<|extra_200|>": TILE}
        | {f"<|visual token {n:06}|>": code for n, code in enumerate(CODES)},
    ),
    "fast_vlm": indexed(FOUR, pixels, vision=ConvNextConfig(**CONVNET)),
    "fuyu": recipe([*TWO, BREAK, *TWO, BREAK, END], fuyu, vision=None, image_size=16, patch_size=8),
    "gemma3": indexed(
        MARKED, pixels, types=image_types, mm_tokens_per_image=4, boi_token_index=BEGIN, eoi_token_index=END
    ),
    "gemma3n": Inline(build=gemma3n, tokens=lambda model: list(MARKED), media=pixels, types=image_types),
    "got_ocr2": indexed(MARKED, pixels, vision=SAM | {"patch_size": 2}),
    "granite4_vision": indexed(
        ONE * 3,
        anyres,
        downsample_rate="1/2",
        deepstack_layer_map=[[-1, 0], [-2, 1]],
        spatial_target_layers=[0, 1, 2, 3],
        qformer_config={"num_hidden_layers": 1},
        **ANYRES,
    ),
    "granite_docling": recipe(
        [BEGIN, TILE, *FOUR, BREAK],
        granite_docling,
        vision=FINE | {"out_hidden_size": 64, "scale_factor": 2, "deepstack_visual_indexes": [0, 1]},
    ),
    "idefics": recipe(
        [BEGIN, *ONE, BEGIN],
        lambda model, rows: {"pixel_values": by_row(rows)},
        types=idefics_types,
        vision=VISION | {"embed_dim": 64},
        token=None,
        perceiver_config={"resampler_n_latents": 4, "resampler_depth": 1, "resampler_n_heads": 2},
        use_resampler=True,
        cross_layer_interval=2,
        alpha_initializer="ones",  # with the default of zero, an image has no effect
    ),
    "idefics2": recipe(
        [BEGIN, *FOUR, BEGIN],
        masked_rows(1),
        perceiver_config={"resampler_n_latents": 4, "resampler_depth": 1, "resampler_n_heads": 2},
    ),
    "idefics3": IDEFICS3,
    "internvl": INTERNVL,
    "janus": recipe(
        MARKED,
        pixels,
        vision=VISION | {"projection_dim": 64, "num_image_tokens": 4},
        vq_config=VQ | {"num_embeddings": 64, "projection_dim": 64, "image_token_embed_dim": 64},
    ),
    "lighton_ocr": recipe(FOUR, sized(16, 16), vision=FINE),
    "llama4": indexed(
        [BEGIN, *ONE, TILE, *ONE, BREAK, WHOLE, *ONE, END],
        tiled(3),
        vision=VISION
        | {"intermediate_size": 256, "projector_input_dim": 64, "projector_output_dim": 64, "vision_output_dim": 64},
        # Queries are scaled by their place in the cache, padding included, in steps of floor_scale.
        text_config={"no_rope_layer_interval": 2, "floor_scale": 4},
        boi_token_index=BEGIN,
        eoi_token_index=END,
    ),
    "llava": indexed(FOUR, pixels),
    "llava_next": indexed(ONE * 10, anyres, **ANYRES),
    # Items are clips here and in video_llava, since llava_next and llava cover their images.
    "llava_next_video": indexed([VIDEO_TOKEN] * 8, clips, vision=FINE, video_token_index=VIDEO_TOKEN, **ANYRES),
    "llava_onevision": indexed(ONE * 10, onevision, video_token_index=VIDEO_TOKEN, **ANYRES),
    "mistral3": PIXTRAL,
    "mistral4": Inline(build=mistral4, tokens=PIXTRAL.tokens, media=PIXTRAL.media),
    "mistral_large4": PIXTRAL,
    "mllama": indexed(
        ONE,
        mllama,
        types=mllama_types,
        vision=VISION | {"num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 128},
        adjust=open_gates,
    ),
    "nemotron_h_omni": recipe(
        MARKED,
        nemotron,
        vision=FINE | {"max_img_size": 16, "video_temporal_patch_size": 2},
        vision_hidden_size=64,
        projector_hidden_size=96,
    ),
    "ovis2": recipe(
        [BEGIN, *ONE, WHOLE, *ONE, TILE, *ONE, END],
        tiled(3),
        vision=VISION | {"hidden_stride": 2},
        visual_indicator_token_ids=[BEGIN, WHOLE, TILE, BREAK, END],
    ),
    "paligemma": indexed(FOUR, pixels, types=prefix_types, projection_dim=64),
    "perception_lm": recipe(
        ONE * 8,
        lambda model, rows: {"pixel_values": images(every(rows), 2)},
        vision=CLIPVisionConfig(**VIT, model_args={"embed_dim": 64}),
        video_token_id=VIDEO_TOKEN,
    ),
    "qianfan_ocr": INTERNVL,
    "smolvlm": IDEFICS3,
    "step3p7": recipe(
        [*[TILE, *ONE, BREAK] * 2, BEGIN, *ONE, END],
        with_crops,
        vision=FINE,
        text_config={"layer_types": [FULL, SLIDING] * 2, "num_sliding_attention_heads": 6, "share_expert_dim": 32},
    ),
    "unlimited_ocr": recipe(ONE * 6, unlimited_ocr, vision={"sam_config": OCR_SAM, "encoder_config": VISION}),
    "video_llava": indexed([VIDEO_TOKEN] * 10, clips, video_token_index=VIDEO_TOKEN),
    "vipllava": indexed(FOUR, pixels, vision_feature_layer=[-2, -1]),
}
# The same classes under other configs.
RECIPES |= {"pp_chart2table": RECIPES["got_ocr2"], "shieldgemma2": RECIPES["gemma3"]}
UNBUILT = {}
