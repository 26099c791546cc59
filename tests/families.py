"""Tiny random vision, mixture-of-experts and hybrid models, laid out as the real ones are.

`save_pretrained` writes other names, expert orientations and config shapes than the published
repositories have, so the files are written by hand.
"""

import json
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tiny import SIZES, make_tokenizer

ARCHITECTURES = {
    "qwen2_vl": "Qwen2VLForConditionalGeneration",
    "qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration",
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
    "qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration",
    "gemma3": "Gemma3ForConditionalGeneration",
    "idefics3": "Idefics3ForConditionalGeneration",
    "llava": "LlavaForConditionalGeneration",
    "mixtral": "MixtralForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "qwen3_next": "Qwen3NextForCausalLM",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
}
ALL = tuple(ARCHITECTURES)
VISION = tuple(family for family in ALL if "Conditional" in ARCHITECTURES[family])
EXPERTS = ("qwen3_vl_moe", "mixtral", "qwen3_moe", "deepseek_v3", "qwen3_next", "qwen3_5_moe")
HYBRID = ("qwen3_next", "qwen3_5", "qwen3_5_moe")
MTP = ("deepseek_v3", *HYBRID)
FLAT = ("qwen2_vl", "qwen2_5_vl")  # the text keys are at the top level of config.json

# fmt: off
# Twelve experts, so that 10 sorts before 2; no matrix is square, so that a lost transpose shows.
MOE = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
SPARSE = MOE | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
SHARED = {"shared_expert_intermediate_size": 384}
LINEAR = {
    "head_dim": 64, "full_attention_interval": 2, "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2, "linear_key_head_dim": 128,
    "linear_num_value_heads": 4, "linear_value_head_dim": 128,
}
QWEN2 = {"head_dim": None, "rope_theta": 1e6,
         "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}}
QWEN3 = {"rope_theta": 5e6, "rope_scaling": {
    "rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 5, 5]}}
QWEN3_5 = LINEAR | {"attn_output_gate": True, "mtp_num_hidden_layers": 1, "rope_parameters": {
    "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
    "mrope_interleaved": True, "mrope_section": [3, 3, 2]}}
# None leaves a key out. Windows are shorter than the samples, so that a lost mask shows.
TEXT = {
    "qwen2_vl": QWEN2,
    "qwen2_5_vl": QWEN2,
    "qwen3_vl": QWEN3 | {"model_type": "qwen3_vl_text"},
    "qwen3_vl_moe": QWEN3 | SPARSE | {"model_type": "qwen3_vl_moe_text"},
    "gemma3": {"model_type": "gemma3_text", "sliding_window": 32, "sliding_window_pattern": 2,
               "query_pre_attn_scalar": 32, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "idefics3": {"model_type": "llama"},
    "llava": {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
    "mixtral": {"head_dim": None, "num_local_experts": 12, "num_experts_per_tok": 2,
                "rope_theta": 1e6},
    "qwen3_moe": SPARSE | {"rope_theta": 1e6},
    # The real latent and head sizes: vLLM's MLA kernels take few others.
    "deepseek_v3": MOE | {
        "head_dim": None, "num_experts": None, "n_routed_experts": 12, "n_shared_experts": 1,
        "n_group": 2, "topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid",
        "norm_topk_prob": True, "routed_scaling_factor": 2.5, "first_k_dense_replace": 1,
        "moe_layer_freq": 1, "intermediate_size": 384, "num_key_value_heads": 4,
        "q_lora_rank": 256, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
        "v_head_dim": 128, "rope_theta": 1e4, "num_nextn_predict_layers": 1},
    "qwen3_next": LINEAR | SPARSE | SHARED | {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "qwen3_5": QWEN3_5 | {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": QWEN3_5 | MOE | SHARED | {"model_type": "qwen3_5_moe_text",
                                             "intermediate_size": None},
}
QWEN_TOWER = {"depth": 2, "hidden_size": 128, "num_heads": 4, "patch_size": 14,
              "spatial_merge_size": 2, "temporal_patch_size": 2}
QWEN3_TOWER = QWEN_TOWER | {"intermediate_size": 256, "patch_size": 16, "in_channels": 3,
                            "num_position_embeddings": 64, "deepstack_visual_indexes": []}
VIT = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256,
       "num_attention_heads": 4, "patch_size": 14, "image_size": 112}
TOWERS = {
    "qwen2_vl": QWEN_TOWER | {"embed_dim": 128, "mlp_ratio": 2, "in_chans": 3},
    "qwen2_5_vl": QWEN_TOWER | {"intermediate_size": 256, "in_chans": 3, "window_size": 56,
                                "fullatt_block_indexes": [1], "tokens_per_second": 2},
    "qwen3_vl": QWEN3_TOWER | {"model_type": "qwen3_vl", "deepstack_visual_indexes": [0]},
    "qwen3_vl_moe": QWEN3_TOWER | {"model_type": "qwen3_vl_moe", "deepstack_visual_indexes": [0]},
    "gemma3": VIT | {"model_type": "siglip_vision_model", "vision_use_head": False},
    "idefics3": VIT | {"model_type": "idefics3"},
    # As in the real one, the last block is stored, but its output is not used.
    "llava": VIT | {"model_type": "clip_vision_model", "image_size": 56},
    "qwen3_5": QWEN3_TOWER | {"model_type": "qwen3_5"},
    "qwen3_5_moe": QWEN3_TOWER | {"model_type": "qwen3_5_moe"},
}
TOP_LEVEL = {
    "gemma3": {"mm_tokens_per_image": 16, "tie_word_embeddings": None},  # tied by default
    "idefics3": {"scale_factor": 2},
    "llava": {"vision_feature_layer": -2, "vision_feature_select_strategy": "default"},
}
# The special tokens, by the config key that holds their id, and what stands for an image.
QWEN_TOKENS = {
    "vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>",
}
TOKENS = dict.fromkeys(VISION, (QWEN_TOKENS, "<|vision_start|><|image_pad|><|vision_end|>")) | {
    "gemma3": ({"boi_token_index": "<start_of_image>", "eoi_token_index": "<end_of_image>",
                "image_token_index": "<image_soft_token>"}, "<start_of_image>"),
    "idefics3": ({"image_token_id": "<image>"}, "<image>"),
    "llava": ({"image_token_index": "<image>"}, "<image>"),
}
IDEFICS_TOKENS = ["<fake_token_around_image>", "<end_of_utterance>", "<global-img>",
                  *(f"<row_{i}_col_{j}>" for i in range(1, 7) for j in range(1, 7))]
# From the names in memory to those on disk.
OLD_QWEN = {r"^model\.visual": "visual", r"^model\.language_model": "model"}
OLD_LLAVA = {
    r"^model\.language_model": "language_model.model", r"^lm_head": "language_model.lm_head",
    r"^model\.vision_tower": "vision_tower.vision_model", r"^model\.multi_modal": "multi_modal",
}
RENAMES = {
    "qwen2_vl": OLD_QWEN, "qwen2_5_vl": OLD_QWEN, "gemma3": OLD_LLAVA, "llava": OLD_LLAVA,
    "mixtral": {r"\.mlp\.": ".block_sparse_moe.",
                "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
}
# fmt: on
FLOAT32 = dict.fromkeys(("qwen3_5", "qwen3_5_moe"), ("A_log", "linear_attn.norm.weight")) | {
    "deepseek_v3": ("e_score_correction_bias",)
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m['content'] %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}IMAGE{% endif %}"
    "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def make_family(folder, family, *, text=None, vision=None, **changes):
    """`text`, `vision` and `changes` override the text, vision and top-level config keys."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer, token_ids = _tokenizer(family)
    content = _config(family, text or {}, vision or {}, token_ids | changes)
    (folder / "config.json").write_text(json.dumps(content, indent=2))
    config = transformers.AutoConfig.from_pretrained(folder)
    save_file(_tensors(family, config), folder / "model.safetensors", metadata={"format": "pt"})
    tokenizer.save_pretrained(folder)
    if family in VISION:
        _save_processor(folder, family, config)
    return folder


def _tokenizer(family):
    if family not in VISION:
        return make_tokenizer(), {}
    tokens, image = TOKENS[family]
    tokenizer = make_tokenizer(TEMPLATE.replace("IMAGE", image))
    extra = IDEFICS_TOKENS if family == "idefics3" else []
    tokenizer.add_tokens([*tokens.values(), *extra], special_tokens=True)
    if family == "gemma3":  # its processor reads them as attributes
        named = {key.removesuffix("_index"): token for key, token in tokens.items()}
        tokenizer = type(tokenizer)(
            tokenizer_object=tokenizer.backend_tokenizer,
            chat_template=tokenizer.chat_template,
            extra_special_tokens=named,
            **tokenizer.special_tokens_map,
        )
    return tokenizer, {key: tokenizer.convert_tokens_to_ids(token) for key, token in tokens.items()}


def _present(config):
    return {key: value for key, value in config.items() if value is not None}


def _config(family, text, vision, changes):
    common = {"vocab_size": 384, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6}
    text = _present(SIZES | common | TEXT[family] | text)
    config = {
        "architectures": [ARCHITECTURES[family]],
        "model_type": family,
        "torch_dtype": "bfloat16",
        "tie_word_embeddings": False,
    }
    config |= {"text_config": text} if family in VISION and family not in FLAT else text
    if family in VISION:
        tower = dict(TOWERS[family])
        if family.startswith("qwen"):  # the merger's output must fit the decoder
            key = "hidden_size" if family == "qwen2_vl" else "out_hidden_size"
            tower[key] = text["hidden_size"]
        config["vision_config"] = tower = _present(tower | vision)
        if family == "llava":
            config["image_seq_length"] = (tower["image_size"] // tower["patch_size"]) ** 2
    return _present(config | TOP_LEVEL.get(family, {}) | changes)


def _tensors(family, config):
    torch.manual_seed(0)
    model = getattr(transformers, ARCHITECTURES[family])._from_config(config, dtype=torch.float32)
    text = config.get_text_config()
    tensors = model.state_dict()
    for name, tensor in tensors.items():
        if tensor.ndim == 1:  # biases start at 0 and norms at 1, which would hide their loss
            # A large correction would send every token to the same experts.
            tensor += (0.02 if "e_score" in name else 0.1) * torch.randn_like(tensor)
            if name.endswith("A_log"):  # or linear attention forgets the image within a few tokens
                tensor -= 6
        else:  # some routers and Gemma's projector start at 0, and most towers are faint
            tensor.normal_(std=0.5 if "conv1d" in name else text.initializer_range)
    if model.lm_head.weight is model.get_input_embeddings().weight:
        del tensors["lm_head.weight"]
    if family == "qwen3_vl_moe":
        tensors = {k: v.mT if ".experts." in k else v for k, v in tensors.items()}
    elif family != "qwen3_5_moe":
        tensors = _per_expert(tensors)
    if family in MTP:
        tensors |= _per_expert(_mtp(family, text, tensors))
    stored = {}
    for name, tensor in tensors.items():
        for pattern, replacement in RENAMES.get(family, {}).items():
            name = re.sub(pattern, replacement, name)
        dtype = torch.float32 if name.endswith(FLOAT32.get(family, ())) else torch.bfloat16
        stored[name] = tensor.to(dtype, copy=True).contiguous()
    return stored


def _per_expert(tensors):
    result = {}
    for name, tensor in tensors.items():
        stem, leaf = name.rsplit(".", 1)
        if not stem.endswith(".experts"):
            result[name] = tensor
            continue
        parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        for index, expert in enumerate(tensor):
            for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                result[f"{stem}.{index}.{part}.weight"] = weight
    return result


def _mtp(family, text, tensors):
    """The layer that drafts a second token, which transformers does not build."""
    hidden, layers = text.hidden_size, text.num_hidden_layers
    join = text.initializer_range * torch.randn(hidden, 2 * hidden)
    if family == "deepseek_v3":
        if not text.num_nextn_predict_layers:
            return {}
        layer, like = f"model.layers.{layers}.", layers - 1
        norms = ("enorm", "hnorm", "shared_head.norm")
        result = {f"{layer}{norm}.weight": 1 + 0.1 * torch.randn(hidden) for norm in norms}
        result[f"{layer}eh_proj.weight"] = join
        result[f"{layer}embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        result[f"{layer}shared_head.head.weight"] = tensors["lm_head.weight"]
    else:
        layer, like = "mtp.layers.0.", text.layer_types.index("full_attention")
        norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        result = {f"mtp.{norm}.weight": 0.1 * torch.randn(hidden) for norm in norms}
        result["mtp.fc.weight"] = join
    for name, tensor in tensors.items():
        if leaf := name.partition(f".layers.{like}.")[2]:
            result[layer + leaf] = tensor.flip(-1)  # the same shapes, with other values
    return result


def _save_processor(folder, family, config):
    """In the published repositories' separate files. An image makes at most 64 tokens."""
    tower, settings = config.vision_config, {}
    image = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    if family.startswith("qwen"):
        name = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL"}.get(family, "Qwen3VL")
        area = (tower.patch_size * tower.spatial_merge_size) ** 2
        image |= {
            "patch_size": tower.patch_size,
            "temporal_patch_size": tower.temporal_patch_size,
            "merge_size": tower.spatial_merge_size,
        }
        if family in FLAT:
            image |= {"min_pixels": 4 * area, "max_pixels": 64 * area}
        else:
            image["size"] = {"shortest_edge": 4 * area, "longest_edge": 64 * area}
            video = image | {"video_processor_type": "Qwen3VLVideoProcessor"}
            (folder / "video_preprocessor_config.json").write_text(json.dumps(video))
        kind = "Qwen2VL"
    elif family == "gemma3":
        name = kind = "Gemma3"
        image["size"] = {"height": tower.image_size, "width": tower.image_size}
        settings = {"image_seq_length": config.mm_tokens_per_image}
    elif family == "idefics3":
        name = kind = "Idefics3"
        image["size"] = image["max_image_size"] = {"longest_edge": tower.image_size}
        side = tower.image_size // tower.patch_size // config.scale_factor
        settings = {"image_seq_len": side**2}
    else:
        name, kind = "Llava", "CLIP"
        image["size"] = {"shortest_edge": tower.image_size}
        image["crop_size"] = {"height": tower.image_size, "width": tower.image_size}
        settings = {
            "patch_size": tower.patch_size,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": config.vision_feature_select_strategy,
        }
    owner = {"processor_class": f"{name}Processor"}
    image |= owner | {"image_processor_type": f"{kind}ImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(image))
    if settings:
        (folder / "processor_config.json").write_text(json.dumps(settings | owner))
