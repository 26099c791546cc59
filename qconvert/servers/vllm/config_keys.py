"""The keys that vLLM reads from a model's configs, beyond those of transformers."""

# vLLM reads these, whether or not transformers' class has them.
SERVER_DEFAULTS = {"sliding_window": None, "logit_scale": 1, "is_causal": True}
SERVER_KEYS = ("scoring_func", "topk_method", "moe_layer_freq", "attention_chunk_size")
# Which of its target's hidden states a draft reads, and how. Each is off or guessed if absent.
DRAFT_KEYS = (
    *("eagle_aux_hidden_state_layer_ids", "aux_hidden_state_layer_ids", "target_layer_ids"),
    *("norm_before_residual", "norm_before_fc", "norm_output", "fc_norm", "mask_token_id"),
    *("use_swa", "attention_value_scale"),
)
# What vLLM takes from generation_config.json, with the value that leaves sampling alone.
SAMPLING_DEFAULTS = {
    **dict.fromkeys(["temperature", "top_p", "repetition_penalty"], 1),
    **dict.fromkeys(["top_k", "min_p", "presence_penalty", "frequency_penalty"], 0),
    "max_new_tokens": None,
}
SAMPLING_RANGES = {
    **dict.fromkeys(["presence_penalty", "frequency_penalty"], (-2, 2)),
    "temperature": (0, 1e9),
    "top_p": (1e-30, 1),
    "min_p": (0, 1),
    "top_k": (-1, 1e18),
    "repetition_penalty": (1e-30, 1e9),
    "max_new_tokens": (1, 1e18),
}
