"""The table of exceptions: every architecture that needs more than its config says, with the reason."""

from dataclasses import dataclass
from functools import cache
from typing import Any


@dataclass(frozen=True)
class Traits:
    # Why cachekit builds no cache for it. Patched `generate` leaves such a model to transformers.
    refusal: str | None = None
    # No cache can serve it, so patched `generate` runs it without one.
    uncached: bool = False
    # With this value in this config field, its code accepts only transformers' own layer classes.
    stock_layers: tuple[str, str] | None = None
    # Its indexer scores the attention's own keys, and stores none.
    indexes_keys: bool = False
    # The config names a window that the model's mask does not apply.
    mask_ignores_window: bool = False
    # Mamba-1's scan starts from zero whatever the cache holds. "replay": its per-token path can take over.
    # "refuse": it has no such path, so a warm state takes one token a forward.
    cold_scan: str | None = None
    # The model multiplies its input by the mask, so the mask covers the new tokens alone.
    mask_new_tokens_only: bool = False
    # The model counts padding as positions: always (True), or from the length in this config field.
    counts_padding: bool | str = False
    # It takes no position_ids and needs none, as ALiBi depends on distances alone.
    relative_positions: bool = False
    # A step's recurrent state cannot be recorded token by token, so speculation cannot take tokens back.
    no_rollback: bool = False
    # Without position_ids it numbers each forward's tokens from 0, whatever the cache holds.
    restarts_positions: bool = False
    # The config's name for its number of positions.
    context_field: str = "max_position_embeddings"
    # Positions start after the pad token's id.
    positions_after_pad: bool = False
    # Why its step cannot run with the position in a tensor, as a compiled or replayed step must.
    no_graph: str | None = None
    # Its step makes tensors from Python data or reads them back, which a CUDA graph cannot record.
    no_capture: bool = False
    # Despite those two, a CPU can replay its step if that is padded on the left to a fixed length.
    replays_padded: bool = False
    # It calls every expert from Python, also those that no token has chosen.
    calls_idle_experts: bool = False
    # Its attention modules say that they are not causal, and its mask makes them so.
    causal_by_mask: bool = False
    # The position of a row's first token, which its own `prepare_inputs_for_generation` sets.
    first_position: int = 0
    # Its own steps of `generate` have been read, and do nothing for text that these traits do not say.
    input_steps_checked: bool = False
    # Its own `generate` ends in transformers', and leaves the cache alone.
    generate_checked: bool = False
    # Its images, audio or encoder prove right in the sweep. Without this they go to transformers under the patch.
    media_checked: bool = False
    # Why it takes no state, although it takes a cache.
    state_refusal: str | None = None
    # Its own `generate` step replaces cross-attention's cache by one without windows, which ours never has.
    replaces_cross_cache: bool = False
    # Unless its encoder's output is of its own class, it derives that output's mask from the input's.
    rebuilds_encoder_mask: bool = False
    # An image's positions depend on how many images the rows before it have.
    numbers_images_across_rows: bool = False
    # Why a state cannot take its images, audio or encoder.
    media_refusal: str | None = None
    # Why its images or audio must come with the first tokens.
    media_first_only: str | None = None
    # It reads or numbers the tokens after its placeholders along with them.
    media_marks_text: bool = False
    # Its token types say which tokens attend both ways, with or without an image.
    types_mark_prefix: bool = False
    # Its mask looks token types up by column, so they must cover the cached tokens too.
    types_cover_cache: bool = False


# Model types, and the traits that they share. A type may stand in several rows.
_TABLE: list[tuple[str, dict[str, Any]]] = [
    ("minimax reformer rwkv xlnet xlstm", {"refusal": "it has a cache class of its own"}),
    ("recurrent_gemma", {"refusal": "it keeps its state on the model, where two caches would corrupt each other"}),
    ("blt", {"refusal": "its hashes, patcher and global layers see only the ids of one call", "uncached": True}),
    ("openai-gpt", {"refusal": "it takes no cache"}),
    ("cpmant prophetnet xlm", {"refusal": "its results with any cache differ from those without"}),
    ("dory", {"stock_layers": ("recurrent_kv_cache_mode", "last_loop")}),
    ("kolibri1_1", {"indexes_keys": True}),
    ("moshi kyutai_speech_to_text", {"mask_ignores_window": True}),
    ("mamba falcon_mamba jamba", {"cold_scan": "replay"}),
    ("zamba", {"cold_scan": "refuse"}),
    ("mamba falcon_mamba", {"mask_new_tokens_only": True}),
    ("git minimax_m3_vl_text", {"counts_padding": True}),
    ("llama4_text", {"counts_padding": "floor_scale"}),
    ("bloom mpt t5 mt5 umt5", {"relative_positions": True}),
    ("bamba", {"restarts_positions": True}),
    ("zamba zaya", {"no_rollback": True}),
    (
        "camembert data2vec-text roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl xmod",
        {"positions_after_pad": True},
    ),
    ("dbrx git mpt mvp roformer trocr", {"no_graph": "it branches or slices on the position or on its data"}),
    ("gpt_neo", {"no_graph": "it applies its window from the number of keys"}),
    ("led", {"no_graph": "it drops the mask of a single token, which would then see empty slots"}),
    ("nllb-moe", {"no_graph": "its router takes the mask's last columns for the new tokens"}),
    ("ctrl mllama_text_model", {"no_graph": "torch.compile cannot trace it"}),
    ("jetmoe phimoe xglm xmod", {"no_capture": True}),
    ("jetmoe", {"calls_idle_experts": True}),
    ("mpt", {"context_field": "max_seq_len"}),
    ("gpt_neo mpt xglm", {"replays_padded": True}),
    ("bigbird_pegasus", {"causal_by_mask": True}),
    ("paligemma", {"first_position": 1, "types_mark_prefix": True}),
    ("gemma3 gemma4 gemma4_unified molmo2 molmo3 shieldgemma2", {"types_cover_cache": True}),
    ("cohere_asr_v2", {"rebuilds_encoder_mask": True}),
    ("t5gemma t5gemma2", {"replaces_cross_cache": True}),
    ("minicpmv4_7 ovis2 ovis2_5", {"media_marks_text": True}),
    ("hunyuan_vl", {"numbers_images_across_rows": True, "media_first_only": "it numbers images by their order"}),
    ("molmo2", {"media_first_only": "all images in a row attend to each other"}),
    ("kosmos-2.5 mllama molmo3", {"media_refusal": "its steps need inputs that describe the images"}),
    ("evolla", {"media_refusal": "its steps need the protein again"}),
    ("git", {"media_refusal": "its images take places in the cache that the ids do not show"}),
    ("fsmt", {"media_refusal": "its results with any cache differ from those without"}),
    ("moonshine_streaming", {"media_refusal": "each of its steps writes into the encoder's output"}),
    ("pp_formulanet", {"media_refusal": "its decoder reads a second output of the encoder"}),
    (
        "blip blip-2 instructblip instructblipvideo kosmos-2",
        {"state_refusal": "its generate hands the prompt to an inner model"},
    ),
    (
        "dia idefics kyutai_speech_to_text vibevoice voxtral_realtime",
        {"state_refusal": "each of its steps takes more than a token"},
    ),
    ("unlimited_ocr", {"state_refusal": "its cache layers must be told where the prompt ends"}),
]
# What has been checked of one type says nothing of a model that has it as its decoder.
_CHECKED = {
    "input_steps_checked": """apertus1p5 bamba canary cohere_asr cohere_asr_v2 cohere_compass cosmos3_edge
        cosmos3_omni ctrl dots3_note ernie4_5_vl_moe exaone4_5 falcon_h1 falcon_mamba florence2 gemma3 gemma4
        gemma4_unified glm46v glm4v glm4v_moe glm_ocr glmga granite_docling hunyuan_vl hy_v4_vl
        hyperclovax_vision_v2 inkling_mm_model mamba mamba2 minicpm_ocr minicpmv4_6 minicpmv4_7 mllama molmo2
        molmo3 nemotron_h ovis2_5 paddleocr_vl paligemma phi3 phi4_multimodal phimoe qwen2_5_omni_thinker
        qwen2_5_vl qwen2_vl qwen3_5 qwen3_5_moe qwen3_omni_moe_thinker qwen3_vl qwen3_vl_moe qwen4 qwen4_exp
        qwen4_moe roc_bert shieldgemma2 vibevoice_asr whisper zamba zamba2""",
    "generate_checked": """cohere_asr_v2 granite_speech granite_speech_plus janus nemo_speechlm pop2piano seamless_m4t
        seamless_m4t_v2 whisper""",
    "media_checked": """apertus1p5 aria audioflamingo3 aya_vision bart bigbird_pegasus blenderbot blenderbot-small
        canary chameleon cohere2_vision cohere_asr cohere_asr_v2 cohere_compass cosmos3_edge cosmos3_omni
        deepseek_ocr2 deepseek_vl deepseek_vl_hybrid dots3_note emu3 encoder-decoder ernie4_5_vl_moe exaone4_5
        fast_vlm florence2 fun_asr_nano fuyu gemma3 gemma3n gemma4 gemma4_unified glm46v glm4v glm4v_moe glm5_next
        glm_ocr glmasr glmga got_ocr2 granite4_vision granite_docling granite_speech granite_speech_plus hunyuan_vl
        hy_v4_vl hyperclovax_vision_v2 idefics2 idefics3 inkling2 inkling2_loop inkling_mm_model internvl janus
        kimi_k25 led lfm2_vl lfm3_vl lighton_ocr llama4 llava llava_next llava_next_video llava_onevision
        llava_onevision1_5 longt5 m2m_100 marian mbart minicpm_ocr minicpmv4_6 minicpmv4_7 minimax_m3_vl mistral3
        mistral4 mistral_large4 molmo2 moonshine moss_transcribe_diarize mt5 muse_glimmer muse_spark musicflamingo
        mvp nemo_speechlm nemotron_h_omni nllb-moe omniasr ovis2 ovis2_5 paddleocr_vl paligemma pegasus pegasus_x
        perception_lm phi4_multimodal pix2struct plbart pop2piano pp_chart2table qianfan_ocr qwen2_5_omni_thinker
        qwen2_5_vl qwen2_audio qwen2_vl qwen3_5 qwen3_5_moe qwen3_asr qwen3_omni_moe_thinker qwen3_vl qwen3_vl_moe
        qwen4 qwen4_exp qwen4_moe seamless_m4t seamless_m4t_v2 shieldgemma2 smolvlm speech-encoder-decoder
        speech_to_text speecht5 step3p7 switch_transformers t5 t5gemma t5gemma2 udop umt5 vibevoice_asr
        video_llama_3 video_llava vipllava vision-encoder-decoder voxtral whisper""",
}


def traits_of(config: Any) -> Traits:
    """The traits of a full config's own type and of its decoder's."""
    return _traits(config.model_type, getattr(getattr(config, "text_config", None), "model_type", None))


@cache
def _traits(own: str | None, decoder: str | None) -> Traits:
    rows = [traits for names, traits in _TABLE if {own, decoder}.intersection(names.split())]
    rows += [{trait: True} for trait, names in _CHECKED.items() if own in names.split()]
    return Traits(**{name: value for traits in rows for name, value in traits.items()})
