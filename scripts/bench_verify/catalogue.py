"""The faults, by group. No two are the same edit to the same kind of tensor.

They were chosen without reading `verify`'s limits, and none is adjusted to its results.
"""

from math import inf, nan

import torch

from . import codes, edits
from .codes import Change, filled, on_bytes, one_element, shifted, shuffled, times, zero_at
from .corpus import UNROUTED
from .damaged import Damage, Fault
from .edits import (
    CONFIG,
    SCHEME,
    change,
    drop,
    edit_json,
    ignore,
    in_last_shard,
    remove,
    rename,
    rewrite,
    setting,
    swap,
    take,
    together,
)
from .files import INDEX

INT8, FP8, NVFP4 = "lc-sq-gptq-int8", "lc-gptq-fp8", "lc-sq-gptq-nvfp4"
STATIC, VISION = "lc-fp8-static-kv", "vision-fp8"
LAYERS, EMBEDDINGS, NORM = "model.layers", "model.embed_tokens", "model.norm"
GENERATION, TEMPLATE = "generation_config.json", "chat_template.jinja"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
PROCESSOR = "preprocessor_config.json"
QWEN = DEEPSEEK = "model.layers.1.mlp"
MIXTRAL = "model.layers.1.block_sparse_moe"
W, PACKED, SCALE = "weight", "weight_packed", "weight_scale"
GLOBAL, INPUT_GLOBAL = "weight_global_scale", "input_global_scale"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 1\n" % (b"0" * 64)


def at(layer: int, part: str = "") -> str:
    """at(3, "q") is model.layers.3.self_attn.q_proj."""
    if part in ("q", "k", "v", "o"):
        part = f"self_attn.{part}_proj"
    elif part in ("gate", "up", "down"):
        part = f"mlp.{part}_proj"
    return f"{LAYERS}.{layer}.{part}".rstrip(".")


def fault(name: str, base: str, places: str | tuple[str, ...], *damages: Damage) -> Fault:
    return Fault(name, base, (places,) if isinstance(places, str) else places, together(*damages))


def tensor(name: str, base: str, module: str, leaf: str, how: Change) -> Fault:
    return fault(name, base, module, change(f"{module}.{leaf}", how))


def swapped(name: str, base: str, one: str, other: str) -> Fault:
    return fault(name, base, (one, other), swap(f"{one}.", f"{other}."))


def config(name: str, base: str, path: str, value: object, *places: str) -> Fault:
    return fault(name, base, (CONFIG, path.split(".")[-1], *places), setting(path, value))


# fmt: off
WEIGHT_SCALES = [
    tensor("scale-q-doubled", INT8, at(7, "q"), SCALE, times(2)),
    tensor("scale-k-doubled", FP8, at(12, "k"), SCALE, times(2)),
    tensor("scale-v-halved", NVFP4, at(17, "v"), SCALE, times(0.5)),
    tensor("scale-o-doubled", NVFP4, at(9, "o"), GLOBAL, times(0.5)),
    tensor("scale-gate-halved", FP8, at(21, "gate"), SCALE, times(0.5)),
    tensor("scale-up-halved", INT8, at(14, "up"), SCALE, times(0.5)),
    tensor("scale-down-doubled", NVFP4, at(19, "down"), GLOBAL, times(0.5)),
    tensor("scale-q-blocks-halved", NVFP4, at(15, "q"), SCALE, times(0.5)),
    tensor("scale-down-times-8", FP8, at(5, "down"), SCALE, times(8)),
    tensor("scale-inverted", INT8, at(25, "o"), SCALE, codes.inverted),
    tensor("scale-global-inverted", NVFP4, at(6, "down"), GLOBAL, codes.inverted),
    tensor("scale-global-left-at-1", NVFP4, at(22, "o"), GLOBAL, filled(1)),
    tensor("scale-rows-shifted", INT8, at(10, "down"), SCALE, shifted(0)),
    tensor("scale-rows-shuffled", FP8, at(16, "up"), SCALE, shuffled(0)),
    tensor("scale-first-row-for-all", INT8, at(20, "gate"), SCALE, lambda x: x[:1].expand_as(x)),
    tensor("scale-rounded-down-to-e8m0", FP8, at(8, "down"), SCALE, codes.powers_of_two_below),
    tensor("scale-negated", INT8, at(18, "v"), SCALE, times(-1)),
    tensor("scale-blocks-swizzled", NVFP4, at(13, "up"), SCALE, on_bytes(codes.swizzled)),
    tensor("scale-blocks-transposed", NVFP4, at(24, "down"), SCALE, on_bytes(codes.column_major)),
    tensor("scale-blocks-shifted", NVFP4, at(4, "gate"), SCALE, on_bytes(shifted(1))),
    tensor("scale-modelopt-divisor", "mo-nvfp4", at(11, "o"), "weight_scale_2", codes.inverted),
    tensor("scale-per-tensor-doubled", "mo-fp8", at(23, "up"), SCALE, times(2)),
    tensor("scale-groups-transposed", "lc-w4a16", at(9, "down"), SCALE, codes.column_major),
    fault("scale-fused-global-differs", NVFP4, (at(8, "up"), at(8, "gate")),
          change(f"{at(8, 'up')}.weight*_scale", times(0.5))),
    fault("scale-fp8-source-left-over", FP8, at(3, "up"), edits.leave_source_scale(at(3, "up"))),
]
INVALID_VALUES = [
    tensor("value-scale-nan", INT8, at(26, "up"), SCALE, one_element(nan)),
    tensor("value-scale-infinite", FP8, at(1, "k"), SCALE, one_element(inf)),
    tensor("value-scale-zero", FP8, at(27, "o"), SCALE, filled(0)),
    tensor("value-block-scale-nan", NVFP4, at(20, "q"), SCALE, on_bytes(one_element(0x7F))),
    tensor("value-global-scale-zero", NVFP4, at(2, "o"), GLOBAL, filled(0)),
    tensor("value-code-nan", FP8, at(15, "down"), W, on_bytes(one_element(0xFF))),
    tensor("value-norm-nan", INT8, at(13, "input_layernorm"), W, one_element(nan)),
    fault("value-fp16-overflow", FP8, at(6, "mlp"),
          change(f"{at(6, 'up')}.{SCALE}", times(2**20)),
          change(f"{at(6, 'down')}.{SCALE}", times(2**-20)), setting("torch_dtype", "float16")),
]
CODES = [
    tensor("codes-nibbles-swapped", NVFP4, at(16, "down"), PACKED, codes.swapped_nibbles),
    tensor("codes-nibbles-swapped-in-k", NVFP4, at(23, "k"), PACKED, codes.swapped_nibbles),
    tensor("codes-halves-packed", NVFP4, at(10, "v"), PACKED, codes.halves_packed),
    tensor("codes-fp4-sign-lost", NVFP4, at(26, "gate"), PACKED, lambda x: x & 0x77),
    fault("codes-fp4-truncated", "lc-nvfp4", at(12, "mlp"), edits.truncate_nvfp4(at(12, "mlp.*"))),
    tensor("codes-fp8-sign-lost", FP8, at(19, "q"), W, on_bytes(lambda x: x & 0x7F)),
    tensor("codes-fp8-mantissa-cut", FP8, at(24, "up"), W, on_bytes(lambda x: x & 0xF8)),
    tensor("codes-e5m2-bytes", FP8, at(11, "v"), W, codes.as_e5m2),
    tensor("codes-fnuz-bytes", FP8, at(22, "gate"), W, codes.as_fnuz),
    tensor("codes-int8-offset", INT8, at(5, "k"), W, on_bytes(lambda x: x ^ 0x80)),
    tensor("codes-int8-wrapped", INT8, at(17, "up"), W, codes.wrapped),
    tensor("codes-int8-clamped-to-int4", INT8, at(23, "down"), W, lambda x: x.clamp(-8, 7)),
    tensor("codes-int4-signed", "lc-w4a16", at(14, "o"), PACKED, on_bytes(lambda x: x ^ 0x88)),
    tensor("codes-tail-zero", INT8, at(8, "up"), W, zero_at(slice(-384, None))),
    tensor("codes-one-rank-zero", FP8, at(13, "down"), W,
           on_bytes(zero_at(slice(None), slice(768, None)))),
    tensor("codes-kv-head-zero", INT8, at(21, "v"), W, zero_at(slice(64, 128))),
]
ORDER = [
    tensor("order-transposed", INT8, at(12, "o"), W, lambda x: x.T),
    tensor("order-column-major", FP8, at(25, "gate"), W, on_bytes(codes.column_major)),
    tensor("order-rows-shifted", NVFP4, at(18, "up"), PACKED, shifted(0)),
    # As GPTQ's ordering by activation, never undone.
    tensor("order-columns-shuffled", INT8, at(27, "down"), W, shuffled(1)),
    tensor("order-rotary-interleaved", INT8, at(4, "q"), "weight*", codes.rotary_interleaved),
    tensor("order-heads-rotated", FP8, at(18, "o"), W, on_bytes(lambda x: x.roll(codes.HEAD, 1))),
    swapped("order-gate-and-up", NVFP4, at(14, "gate"), at(14, "up")),
    swapped("order-k-and-v", FP8, at(9, "k"), at(9, "v")),
    swapped("order-two-layers", INT8, at(15), at(16)),
    swapped("order-two-norms", FP8, at(20, "input_layernorm"), at(20, "post_attention_layernorm")),
    fault("order-layer-repeated", NVFP4, at(21), edits.overwrite(at(21), at(20))),
]
UNQUANTIZED = [
    fault("smooth-norm-only", INT8, at(9), take(f"{at(9)}.self_attn.[qkv]_proj.*", "lc-int8")),
    fault("smooth-weights-only", NVFP4, at(25), take(f"{at(25)}.post_attention_layernorm.*")),
    fault("smooth-k-left-out", INT8, at(22, "k"), take(f"{at(22, 'k')}.*", "lc-int8")),
    tensor("norm-plus-one", FP8, at(14, "post_attention_layernorm"), W, lambda x: x + 1),
    tensor("norm-final-reset", INT8, NORM, W, filled(1)),
    tensor("embeddings-shifted", FP8, EMBEDDINGS, W, shifted(0)),
    tensor("embeddings-tail-zero", NVFP4, EMBEDDINGS, W, zero_at(slice(-1024, None))),
    fault("head-eos-row-zero", INT8, "lm_head", edits.untie_without_eos),
]
ACTIVATIONS = [
    fault("input-all-clipped", NVFP4, LAYERS, change(f"*.{INPUT_GLOBAL}", times(64))),
    tensor("input-down-clipped", NVFP4, at(15, "down"), INPUT_GLOBAL, times(256)),
    tensor("input-underflows", NVFP4, at(12, "o"), INPUT_GLOBAL, times(2**-18)),
    tensor("input-static-clipped", STATIC, at(10, "mlp"), "[gu]*.input_scale", times(1 / 64)),
    tensor("input-modelopt-divisor", "mo-fp8", at(17, "o"), "input_scale", codes.inverted),
    fault("input-scale-missing", NVFP4, at(7, "down"), drop(f"{at(7, 'down')}.{INPUT_GLOBAL}")),
    tensor("kv-zero", STATIC, at(3, "self_attn"), "[kv]_scale", filled(0)),
    tensor("kv-keys-clipped", STATIC, at(13, "self_attn"), "k_scale", times(1 / 32)),
    tensor("kv-values-clipped", "mo-fp8-kv", at(20, "self_attn"), "*.v_scale", times(1 / 32)),
    tensor("kv-values-underflow", STATIC, at(24, "self_attn"), "v_scale", times(2**18)),
    fault("kv-scale-missing", "q-fp8", at(6, "self_attn"), drop(at(6, "self_attn.v_scale"))),
    fault("kv-scales-misnamed", "q-nvfp4", LAYERS, rename(".k_scale", ".key_cache_scale")),
]
EXPERTS = [
    tensor("expert-dead", "moe-nvfp4", f"{QWEN}.experts.7", f"down_proj.{PACKED}", filled(0)),
    tensor("expert-scale-doubled", "moe-int8", f"{MIXTRAL}.experts.4", f"w3.{SCALE}", times(2)),
    tensor("expert-unrouted-nan", "moe-fp8", f"{DEEPSEEK}.experts.{UNROUTED}",
           f"down_proj.{SCALE}", one_element(nan)),
    tensor("expert-uncalibrated", "moe-nvfp4", f"{QWEN}.experts.3",
           f"down_proj.{INPUT_GLOBAL}", filled(inf)),
    tensor("expert-fused-global-differs", "moe-nvfp4", f"{QWEN}.experts.5",
           "up_proj.weight*_scale", times(0.5)),
    tensor("expert-shared-dead", "moe-fp8", f"{DEEPSEEK}.shared_experts",
           f"up_proj.{W}", filled(0)),
    # As when names are sorted as text.
    swapped("expert-swapped", "moe-lc-fp8", f"{QWEN}.experts.2", f"{QWEN}.experts.10"),
    swapped("expert-w1-and-w3", "moe-int8", f"{MIXTRAL}.experts.9.w1", f"{MIXTRAL}.experts.9.w3"),
    fault("expert-missing", "moe-lc-fp8", f"{QWEN}.experts.8", drop(f"{QWEN}.experts.8.*")),
    tensor("router-rows-shifted", "moe-nvfp4", f"{QWEN}.gate", W, shifted(0)),
    fault("router-quantized", "moe-int8", f"{MIXTRAL}.gate",
          edits.quantize_router(f"{MIXTRAL}.gate")),
    config("router-top-k-changed", "moe-lc-fp8", "num_experts_per_tok", 1),
    Fault("expert-group-cut-at-tp-2", "moe-nvfp4", (LAYERS, "moe_intermediate_size"),
          edits.widen_nvfp4_experts, tp=2),
]
TENSORS = [
    fault("tensor-scale-missing", FP8, at(10, "o"), drop(f"{at(10, 'o')}.{SCALE}")),
    fault("tensor-global-missing", NVFP4, at(28, "v"), drop(f"{at(28, 'v')}.{GLOBAL}")),
    fault("tensor-norm-missing", INT8, at(19, "input_layernorm"),
          drop(at(19, "input_layernorm.*"))),
    fault("tensor-last-layer-missing", FP8, (at(29), "num_hidden_layers"), drop(at(29, "*"))),
    fault("tensor-bias-missing", VISION, at(1, "k"), drop(f"{at(1, 'k')}.bias")),
    fault("tensor-tower-renamed", VISION, ("visual", "vision_config"),
          rename("visual.", "model.language_model.visual.")),
    fault("tensor-scale-misnamed", INT8, at(2, "gate"),
          rename(f"{at(2, 'gate')}.{SCALE}", f"{at(2, 'gate')}.scales")),
    tensor("tensor-row-short", INT8, at(24, "k"), W, lambda x: x[:-1]),
    tensor("tensor-fp8-stored-as-bytes", FP8, at(7, "up"), W, lambda x: x.view(torch.uint8)),
    fault("tensor-left-in-bf16", FP8, at(17, "down"), take(f"{at(17, 'down')}.*")),
    fault("tensor-fused-part-in-bf16", FP8, at(23, "self_attn"),
          take(f"{at(23, 'k')}.*"), ignore(at(23, "k"))),
]
SETTINGS = [
    fault("ignore-quantized-module", INT8, at(11, "down"), ignore(at(11, "down"))),
    fault("ignore-overmatches", FP8, tuple(at(layer) for layer in range(10, 20)),
          take(at(1, "*_proj.*")), ignore("re:.*layers.1.*")),
    config("ignore-lacks-tower", VISION, "quantization_config.ignore", ["lm_head"], "visual"),
    config("targets-lack-mlp", INT8, f"{SCHEME}.targets", ["re:.*self_attn.*_proj$"], LAYERS),
    fault("scheme-dropped", FP8, (CONFIG, "quantization_config", LAYERS),
          edit_json(CONFIG, lambda content: content.pop("quantization_config"))),
    config("scheme-says-per-tensor", INT8, f"{SCHEME}.weights.strategy", "tensor", LAYERS),
    config("scheme-says-group-32", NVFP4, f"{SCHEME}.weights.group_size", 32, LAYERS),
    fault("scheme-says-int8", FP8, (CONFIG, LAYERS),
          rewrite(CONFIG, lambda text: text.replace(b'"float', b'"int'))),
    fault("scheme-says-static-inputs", FP8, (CONFIG, LAYERS),
          setting(f"{SCHEME}.input_activations.dynamic", False),
          setting(f"{SCHEME}.input_activations.strategy", "tensor")),
    config("config-rope-theta", INT8, "rope_theta", 10000),
    config("config-rope-scaling", NVFP4, "rope_scaling", {"rope_type": "linear", "factor": 2.0}),
    config("config-activation", FP8, "hidden_act", "gelu"),
    config("config-layer-short", INT8, "num_hidden_layers", 29, at(29)),
    config("config-untied", NVFP4, "tie_word_embeddings", False, "lm_head"),
]
TEXT = [
    fault("tokenizer-missing", INT8, TOKENIZER, remove(TOKENIZER)),
    fault("tokenizer-ids-swapped", FP8, TOKENIZER, edit_json(TOKENIZER, edits.swap_tokens)),
    fault("tokenizer-merges-cut", NVFP4, TOKENIZER, edit_json(TOKENIZER, edits.halve_merges)),
    fault("template-missing", FP8, (TEMPLATE, "chat_template"), remove(TEMPLATE)),
    fault("template-never-prompts", INT8, (TEMPLATE, "chat_template"),
          rewrite(TEMPLATE, lambda text: text.replace(b"add_generation_prompt", b"false"))),
    fault("eos-lost", NVFP4, (GENERATION, CONFIG, TOKENIZER_CONFIG, "eos_token_id", "eos_token"),
          setting("eos_token_id", 0), setting("eos_token_id", 0, GENERATION),
          setting("eos_token", "<|endoftext|>", TOKENIZER_CONFIG)),
    fault("eos-includes-newline", INT8, (GENERATION, "eos_token_id"),
          setting("eos_token_id", [2, 198], GENERATION)),
    # vLLM takes it as the limit of every request.
    fault("generation-one-token", FP8, (GENERATION, "max_new_tokens"),
          setting("max_new_tokens", 1, GENERATION)),
    fault("processor-missing", VISION, PROCESSOR, remove(PROCESSOR)),
    fault("processor-no-rescale", VISION, (PROCESSOR, "do_rescale"),
          setting("do_rescale", False, PROCESSOR)),
]
FILES = [
    fault("shard-missing", INT8, (), in_last_shard(remove)),
    fault("shard-cut-short", FP8, (), in_last_shard(lambda x: rewrite(x, lambda b: b[:-4096]))),
    fault("shard-tail-unwritten", FP8, (), in_last_shard(edits.zero_tail)),
    fault("shard-lfs-pointer", NVFP4, (),
          in_last_shard(lambda x: rewrite(x, lambda _: LFS_POINTER))),
    fault("shard-header-lies", INT8, (),
          in_last_shard(lambda x: rewrite(x, lambda b: b.replace(b"[576,1]", b"[976,1]", 1)))),
    fault("shard-stale-twin", INT8, at(0, "input_layernorm"),
          edits.stale_copy(at(0, "input_layernorm.weight"))),
    fault("index-omits-shard", NVFP4, INDEX, in_last_shard(edits.unlist)),
    fault("index-points-outside", INT8, INDEX, in_last_shard(edits.move_outside)),
    fault("index-cut-short", FP8, INDEX, rewrite(INDEX, lambda text: text[: len(text) // 2])),
]
# fmt: on

GROUPS = {
    "Wrong weight scales": WEIGHT_SCALES,
    "NaN, zero and overflow": INVALID_VALUES,
    "Wrong codes": CODES,
    "Wrong order": ORDER,
    "Smoothing, norms and embeddings": UNQUANTIZED,
    "Input and KV scales": ACTIVATIONS,
    "Experts and routers": EXPERTS,
    "Missing or malformed tensors": TENSORS,
    "config.json": SETTINGS,
    "Tokenizer, generation and processor": TEXT,
    "Shards and index": FILES,
}
FAULTS = {fault.name: fault for group in GROUPS.values() for fault in group}
