"""Vision models that take images as a run of flattened patches."""

import torch
from torch.nn.functional import pad

from tests.media_zoo.recipe import Inline, every, noise
from tests.zoo import FULL, IMAGE_TOKEN, INDEXED, LINEAR, SLIDING

START, END, LOW_START, LOW_PATCH, NEWLINE, SLICE_START, SLICE_END, VIDEO, VIDEO_START, VIDEO_END = range(110, 120)
PATCH = 4
PIXELS = 3 * PATCH * PATCH
HEIGHT, WIDTH = 4, 6  # in patches; merging 2x2 of them leaves six tokens
IMAGE = [START, *[IMAGE_TOKEN] * 6, END]

IDS = {"image_token_id": IMAGE_TOKEN, "video_token_id": VIDEO}
QWEN_IDS = IDS | {"vision_start_token_id": START, "vision_end_token_id": END}
GLM_IDS = IDS | {
    "image_start_token_id": START,
    "image_end_token_id": END,
    "video_start_token_id": VIDEO_START,
    "video_end_token_id": VIDEO_END,
}

VISION = {"num_hidden_layers": 2, "patch_size": PATCH}
QWEN_VISION = {"depth": 2, "patch_size": PATCH, "out_hidden_size": 64}
WINDOWED = QWEN_VISION | {"window_size": 4 * PATCH, "fullatt_block_indexes": [1]}
QWEN3_VISION = QWEN_VISION | {"num_position_embeddings": 16}
DEEPSTACK = QWEN3_VISION | {"deepstack_visual_indexes": [0, 1]}
GLM_VISION = QWEN_VISION | {"image_size": 16}
GEMMA_VISION = VISION | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "head_dim": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "position_embedding_size": 8,
}
HUNYUAN_VISION = VISION | {"out_hidden_size": 64, "max_image_size": 32}
KIMI_VISION = VISION | {"pos_emb_height": 4, "pos_emb_width": 4}
MUSE_VISION = KIMI_VISION | {"num_hidden_layers": 4}
MUSE_AUDIO = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "out_hidden_size": 64}
MUSE = IDS | {"out_hidden_size": 256, "projector_hidden_size": 64}


def mrope(*sections, **more):
    """The sections share out a head's frequencies among the axes. A low base makes each of them count."""
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections), **more}}


MROPE, HALF_MROPE = mrope(3, 3, 2), mrope(2, 1, 1, partial_rotary_factor=0.5)
MIXED = {"layer_types": [SLIDING, FULL] * 2}
CONV = {"layer_types": ["conv", FULL] * 2}
# The n-gram embedding, off by default, adds states to the cache.
NGRAMS = {"ple_layer_ids": [1], "ngram_vocab_size_base": 64, "heads_per_ngram": 2, "eos_token_id": 2}


def among(ids, marked):
    return torch.isin(ids, torch.tensor(marked)).long()


def image_types(model, ids):
    return {"mm_token_type_ids": among(ids, [IMAGE_TOKEN])}


def ernie_types(model, ids):
    """The markers go to the vision experts too, but are numbered as text."""
    return image_types(model, ids) | {"moe_mm_token_type_ids": among(ids, [START, IMAGE_TOKEN, END])}


def no_types(model, ids):
    return {}


def grid(*shape, size=(HEIGHT, WIDTH)):
    """The patches of all images one after another, each of this shape, and a grid for each image."""

    def media(model, rows):
        items = every(rows)
        return {
            "pixel_values": torch.cat([noise(item, size[0] * size[1], *shape) for item in items]),
            "image_grid_thw": torch.tensor([[1, *size]] * len(items)),
        }

    return media


ONE_FRAME, TWO_FRAMES, SQUARES = grid(PIXELS), grid(2 * PIXELS), grid(3, PATCH, PATCH)


def inline(top, vision, text=None, *, tokens=IMAGE, media=TWO_FRAMES, types=image_types):
    fields = top | {"vision_config": vision, "text_config": text or {}}
    return Inline(fields=fields, tokens=lambda model: tokens, media=media, types=types)


def video_llama_media(model, rows):
    return ONE_FRAME(model, rows) | {"image_merge_sizes": torch.full((len(every(rows)),), 2)}


def inkling_media(model, rows):
    return {"pixel_values": torch.cat([noise(item, 6, 2, PATCH, PATCH, 3) for item in every(rows)])}


def padded(rows, count, width):
    """One entry for each image, with room for more patches than it has."""
    return torch.stack([pad(noise(item, count, width), (0, 0, 0, 4)) for item in every(rows)])


def gemma(vision, height, width, pixels):
    def media(model, rows):
        places = torch.tensor([[x, y] for y in range(height) for x in range(width)] + [[-1, -1]] * 4)
        values = padded(rows, height * width, pixels)
        return {"pixel_values": values, "image_position_ids": places.repeat(len(values), 1, 1)}

    # The config has no vision tower by default, so the zoo does not shrink this one.
    vision = vision | {"patch_size": PATCH, "pooling_kernel_size": 2, "initializer_range": 0.2}
    ids = IDS | {"boi_token_id": START, "eoi_token_id": END}
    return inline(ids, vision, {"use_bidirectional_attention": "vision"}, media=media)


def lfm2_media(model, rows):
    values = padded(rows, HEIGHT * WIDTH, PIXELS)
    return {
        "pixel_values": values,
        "pixel_attention_mask": values.any(-1).int(),
        "spatial_shapes": torch.tensor([[HEIGHT, WIDTH]] * len(values)),
    }


def minicpm(top, text, merge, types=no_types):
    """An overview of 2x2 tokens and two slices of 1x2, one above the other, all in one strip of patches."""
    sizes = torch.tensor([[2, 2], [1, 2], [1, 2]], dtype=torch.int32) * merge
    piece = [SLICE_START, IMAGE_TOKEN, IMAGE_TOKEN, SLICE_END]
    tokens = [START, *[IMAGE_TOKEN] * 4, END, *piece, NEWLINE, *piece]

    def media(model, rows):
        strips = [noise(item, 1, 3, PATCH, PATCH * int(sizes.prod(-1).sum())) for item in every(rows)]
        return {"pixel_values": torch.cat(strips, -1), "target_sizes": sizes.repeat(len(strips), 1)}

    top = IDS | top | {"insert_layer_id": 0}
    return inline(top, VISION | {"image_size": 16}, text, tokens=tokens, media=media, types=types)


def molmo2_media(model, rows):
    """An overview and one crop of 4x4 patches each. Pooling lists each token's 2x2 patches, counted per image."""
    items = every(rows)
    pooling = torch.arange(32).view(4, 2, 2, 2).transpose(1, 2).reshape(8, 4)
    return {
        "pixel_values": torch.cat([noise(item, 2, 16, PIXELS) for item in items]),
        "image_token_pooling": pooling.repeat(len(items), 1),
        "image_grids": torch.full((len(items), 4), 2),
        "image_num_crops": torch.full((len(items),), 2),
    }


def molmo3_media(model, rows):
    """Each patch has a time, a row and a column. Time counts on through the images of a prompt."""
    places = [torch.cartesian_prod(torch.arange(2 * len(row)), torch.arange(4), torch.arange(4)) for row in rows]
    return molmo2_media(model, rows) | {"image_position_ids": torch.cat(places).view(-1, 16, 3)}


def molmo2_types(model, ids):
    return {"mm_token_type_ids": among(ids, [START, END, LOW_START, LOW_PATCH, NEWLINE, IMAGE_TOKEN])}


def molmo3_types(model, ids):
    return molmo2_types(model, ids) | {"grounding_indices": torch.full((*ids.shape, 3), -1)}  # no points in the prompt


MOLMO_ROWS = [IMAGE_TOKEN, IMAGE_TOKEN, NEWLINE] * 2
MOLMO_VISION = VISION | {"image_size": [16, 16]}
MOLMO = {
    "adapter_config": {"vision_feature_layer": [1, 0], "text_hidden_size": 64},
    "image_patch_id": IMAGE_TOKEN,
    "image_start_token_id": START,
    "image_end_token_id": END,
    "low_res_image_start_token_id": LOW_START,
}
MOLMO3 = MOLMO | {
    "image_low_res_id": LOW_PATCH,
    # Its generate indexes the logits with these.
    "point_patch_id": 100,
    "point_subpatch_id": 101,
    "point_loc_id": 102,
    "seg_mask_id": 103,
    "center_patch_id": 104,
    "point_query_dims": [16, 16, 16],
    "subpatch_hidden_size": 16,
    "patch_position_embedding_size": 48,
}
MINICPM_MARKERS = {
    "image_start_id": START,
    "image_end_id": END,
    "slice_start_id": SLICE_START,
    "slice_end_id": SLICE_END,
    "newline_id": NEWLINE,
}
INKLING2 = inline(
    {"image_token_id": IMAGE_TOKEN},
    VISION | {"posemb_grid_size": 4, "projection_hidden_dim": 64, "text_hidden_size": 64},
    {"n_layers_per_attn_res_block": 1, "num_experts_per_tok": 4},  # in its loops, rounding flips a choice of experts
    media=grid(2 * PATCH, 2 * PATCH, 3, size=(2, 3)),
    types=no_types,
)

RECIPES = {
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe", "cosmos3_omni"], inline(QWEN_IDS, DEEPSTACK, MROPE)),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe", "qwen4"], inline(QWEN_IDS, QWEN3_VISION, HALF_MROPE)),
    **dict.fromkeys(["qwen4_exp", "qwen4_moe"], inline(QWEN_IDS, QWEN3_VISION, HALF_MROPE | NGRAMS)),
    **dict.fromkeys(["glm46v", "glm4v", "glm4v_moe", "glmga"], inline(GLM_IDS, GLM_VISION, HALF_MROPE)),
    **dict.fromkeys(["inkling2", "inkling2_loop"], INKLING2),
    "qwen2_vl": inline(QWEN_IDS, {"depth": 2, "embed_dim": 32, "patch_size": PATCH}, MIXED | MROPE),
    "qwen2_5_vl": inline(QWEN_IDS, WINDOWED, MIXED | MROPE),
    "gemma4": gemma(GEMMA_VISION, HEIGHT, WIDTH, PIXELS),
    # The processor of gemma4_unified merges the patches itself.
    "gemma4_unified": gemma({"mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 8}, 2, 3, 4 * PIXELS),
    "cohere_compass": inline(QWEN_IDS, DEEPSTACK),
    "cosmos3_edge": inline(
        QWEN_IDS | {"projector_hidden_size": 64}, VISION | {"num_patches": 16}, MROPE, media=ONE_FRAME
    ),
    "dots3_note": inline(
        IDS | {"audio_config": {"downsample_hidden_size": 8, "adapter_input_size": 64, "adapter_out_dim": 64}},
        VISION | {"mlp_layer_types": ["dense", "sparse"], "adapter_in_dim": 64, "adapter_out_dim": 64},
        media=ONE_FRAME,
        types=no_types,
    ),
    "ernie4_5_vl_moe": inline(
        GLM_IDS,
        {"depth": 2, "patch_size": PATCH},
        MROPE | {"moe_intermediate_size": [32, 16]},
        media=ONE_FRAME,
        types=ernie_types,
    ),
    "exaone4_5": inline(IDS, WINDOWED, types=no_types),
    "glm5_next": inline(
        GLM_IDS,
        GLM_VISION | {"projection_intermediate_size": 96},
        {"qk_rope_head_dim": 0, "index_kpool": 2, "layer_types": [LINEAR, INDEXED] * 2},
    ),
    "glm_ocr": inline(GLM_IDS, GLM_VISION, MROPE),
    # Placeholders also stand for the end of each row, and in hunyuan_vl for the image's own start and end.
    "hunyuan_vl": inline(
        {"image_token_id": IMAGE_TOKEN, "im_start_id": START, "im_end_id": END},
        HUNYUAN_VISION,
        mrope(2, 2, 2, 2) | {"head_dim": 16},
        tokens=[START, *[IMAGE_TOKEN] * 10, END],
        media=ONE_FRAME,
    ),
    "hy_v4_vl": inline(IDS, HUNYUAN_VISION, mrope(2, 1, 1), tokens=[START, *[IMAGE_TOKEN] * 8, END], media=ONE_FRAME),
    "hyperclovax_vision_v2": inline(IDS, WINDOWED, types=no_types),
    "inkling_mm_model": inline(
        {"image_token_id": IMAGE_TOKEN, "image_bos_token_id": START, "audio_config": {"n_mel_bins": 4}},
        {"patch_size": PATCH},
        tokens=IMAGE[:-1],
        media=inkling_media,
        types=no_types,
    ),
    "kimi_k25": inline(QWEN_IDS | {"projection_hidden_size": 64}, KIMI_VISION, media=SQUARES, types=no_types),
    "lfm2_vl": inline(
        {"image_token_id": IMAGE_TOKEN, "projector_hidden_size": 64},
        VISION | {"num_patches": 16},
        media=lfm2_media,
        types=no_types,
    ),
    "lfm3_vl": inline(QWEN_IDS | {"projector_hidden_size": 64}, CONV | {"patch_size": PATCH}, types=no_types),
    "llava_onevision1_5": inline(QWEN_IDS, QWEN_VISION, media=ONE_FRAME, types=no_types),
    "minicpm_ocr": minicpm({}, {}, 2),
    "minicpmv4_6": minicpm({}, HALF_MROPE, 4),
    "minicpmv4_7": minicpm(MINICPM_MARKERS, HALF_MROPE, 4, image_types),
    "minimax_m3_vl": inline(
        {"image_token_index": IMAGE_TOKEN, "video_token_index": VIDEO, "projector_hidden_size": 64},
        VISION,
        types=no_types,
    ),
    "molmo2": inline(
        MOLMO,
        MOLMO_VISION,
        tokens=[LOW_START, *MOLMO_ROWS, END, START, *MOLMO_ROWS, END],
        media=molmo2_media,
        types=molmo2_types,
    ),
    "molmo3": inline(
        MOLMO3,
        MOLMO_VISION,
        tokens=[LOW_START, *[LOW_PATCH] * 4, END, START, *MOLMO_ROWS, END],
        media=molmo3_media,
        types=molmo3_types,
    ),
    "muse_glimmer": inline(MUSE, MUSE_VISION, types=no_types),
    "muse_spark": inline(MUSE | {"audio_config": MUSE_AUDIO}, MUSE_VISION, {"moe_hidden_size": 32}, types=no_types),
    "ovis2_5": inline(GLM_IDS, {"patch_size": PATCH, "image_size": 16}, media=ONE_FRAME, types=no_types),
    "paddleocr_vl": inline(QWEN_IDS, VISION | {"image_size": 16}, MROPE, media=SQUARES),
    "video_llama_3": inline(IDS, VISION, tokens=IMAGE[1:-1], media=video_llama_media, types=no_types),
}
UNBUILT = {}
