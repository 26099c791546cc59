"""Tiny random models of the real families, and ways to damage a checkpoint."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL_TOKENS = ["<pad>", "<s>", "</s>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 272,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.05,
}
# Windows are shorter than the samples, so that a lost mask shows.
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 64},
    "mistral": {"sliding_window": 8},
    "gemma": {},
    "gemma2": {"sliding_window": 8, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {},
}
QUICK = {"samples": 4, "seq_len": 64}


def make_tokenizer(template=TEMPLATE):
    """One token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate([*SPECIAL_TOKENS, *alphabet])}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    pad, bos, eos = SPECIAL_TOKENS
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token=pad, bos_token=bos, eos_token=eos, chat_template=template
    )


def make_model(folder, family="llama", dtype=torch.bfloat16, shard_size="1GB", **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **(SIZES | FAMILIES.get(family, {}) | changes))
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases start at 0 and norms at 1, which would hide their loss
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=shard_size)
    make_tokenizer().save_pretrained(folder)
    return folder


def read_tensors(folder):
    return {k: v for shard in folder.glob("*.safetensors") for k, v in load_file(shard).items()}


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def altered(folder, copy, tensors=None, config=None):
    """A copy of a one-shard checkpoint, after these functions have changed its dictionaries."""
    shutil.copytree(folder, copy)
    if tensors:
        content = read_tensors(folder)
        content = {name: tensor.clone() for name, tensor in content.items()}
        tensors(content)
        save_file(content, copy / "model.safetensors", metadata={"format": "pt"})
        forget_checksums(copy)
    if config:
        content = read_config(folder)
        config(content)
        (copy / "config.json").write_text(json.dumps(content))
    return copy


def forget_checksums(folder):
    """Or any change would fail, whether or not the check that is being tested finds it."""
    if (path := folder / "qconvert.json").exists():
        record = json.loads(path.read_text())
        record.pop("checksums", None)
        path.write_text(json.dumps(record))


def foreign(folder):
    """As if another tool had made it."""
    (folder / "qconvert.json").unlink()
    return folder


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def but_for_loops(report):
    """Its findings. Whether a random model's replies loop depends on the CPU's sums."""
    by_chance = {("reply-loop", "warning"), ("reference-degenerate", "warning")}
    return [x for x in report.findings if (x.code, x.severity) not in by_chance]


def by_code(report):
    return {finding.code: finding for finding in report.findings}


def sample_ids(length=24, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, 259, (length,), generator=generator).tolist()
