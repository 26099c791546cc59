"""Which edits to numbers count as faults. It uses neither qconvert's code nor its verdicts.

- A weight: it moves by over twice what its format's rounding costs, or by over 10%, whichever is
  less; or one of its rows moves by over half of its own length and of the median row's.
- A 16-bit tensor: the same, at 10%.
- A scale or zero point of inputs, queries, keys or values: on 256 tokens of other text, their mean
  rounding error is over twice what it was.
- NaN and infinity always count.
"""

from functools import lru_cache
from pathlib import Path
from random import Random
from typing import Any

import torch
from torch import Tensor

from .damaged import Copy
from .families import family_of
from .files import Tensors, read_tensors
from .samples import token_rows
from .stored import E4M3, Matrix, nearest_e2m1, quantized_modules

WHOLE = {"int8": 0.02, "fp8": 0.054}
MOST, ROW, RANGE = 0.1, 0.5, 2.0
RANGE_SUFFIXES = (".input_scale", ".input_global_scale", ".input_zero_point")
KV_SUFFIXES = (".q_scale", ".k_scale", ".v_scale")


def measure(copy: Copy, before: Tensors, base: Path) -> tuple[float, bool]:
    """The largest change to a tensor, and whether it is a fault. For ranges that is the error."""
    changed = [name for name, x in copy.tensors.items() if x is not before[name]]
    is_transposed, quantized = family_of(base).is_transposed, set(quantized_modules(before))
    results, matrices = [(0.0, False)], set()
    for name in changed:
        module, _, suffix = name.rpartition(".")
        if not copy.tensors[name].float().isfinite().all():
            return 1.0, True
        if name.endswith((*RANGE_SUFFIXES, *KV_SUFFIXES)):
            old, new = (_range_error(x, name, base) for x in (before, copy.tensors))
            results.append((new, not new <= RANGE * old))
        elif module in quantized and suffix != "bias":
            matrices.add(module)
        else:
            results.append(moves(before[name].float(), copy.tensors[name].float(), MOST))
    for module in sorted(matrices)[:4]:  # of a fault in many, the first few decide
        sound, damaged = (Matrix(x, module, is_transposed) for x in (before, copy.tensors))
        results.append(moves(sound.decode(), damaged.decode(), WHOLE.get(sound.number, MOST)))
    return max(x for x, _ in results), any(x for _, x in results)


def moves(old: Tensor, new: Tensor, limit: float) -> tuple[float, bool]:
    if not new.isfinite().all():
        return 1.0, True
    whole = ((new - old).norm() / old.norm()).item()
    if old.ndim == 1:
        return whole, whole > limit
    lengths = old.norm(dim=1)
    is_far = (new - old).norm(dim=1) > ROW * lengths.clamp(min=lengths.median())
    return whole, whole > limit or bool(is_far.any())


def _range_error(tensors: Tensors, name: str, base: Path) -> float:
    module, _, suffix = name.rpartition(".")
    if name.endswith(KV_SUFFIXES):
        layer = next(x for x in name.split(".") if x.isdigit())
        x = _activations(base)[f"{layer}.{suffix[0]}"]
        found = _through_e4m3(x, tensors[name].float())
    elif suffix == "input_global_scale":
        x, divisor = _activations(base)[module], tensors[name].float()
        groups = x.unflatten(1, (-1, 16))
        scale = _through_e4m3(groups.abs().amax(2, keepdim=True) / 6, 1 / divisor)
        found = (nearest_e2m1((groups / scale).nan_to_num(0, 0, 0)) * scale).flatten(1)
    else:
        x, scale = _activations(base)[module], tensors[f"{module}.input_scale"].float()
        if tensors[f"{module}.weight"].dtype == E4M3:
            found = _through_e4m3(x, scale)
        else:
            zero = tensors.get(f"{module}.input_zero_point", torch.zeros(1)).float()
            found = (((x / scale).round() + zero).clamp(-128, 127) - zero) * scale
    return ((found - x).norm(dim=1) / x.norm(dim=1)).mean().item()


def _through_e4m3(x: Tensor, scale: Tensor) -> Tensor:
    return (x / scale).clamp(-448, 448).to(E4M3).float() * scale


@lru_cache(1)
def _activations(base: Path) -> Tensors:
    """By transformers, on the decoded weights: each module's inputs; `3.k` is layer 3's keys."""
    import transformers
    from transformers.initialization import no_init_weights
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    tensors, is_transposed = read_tensors(base), family_of(base).is_transposed
    modules, seen = quantized_modules(tensors), dict[str, list[Tensor]]()
    for module in modules:
        weight = Matrix(tensors, module, is_transposed).decode()
        tensors[f"{module}.weight"] = weight.T if is_transposed else weight

    def attend(module: Any, *given: Any, **rest: Any) -> Any:
        for kind, x in zip("qkv", given, strict=False):
            seen.setdefault(f"{module.layer_idx}.{kind}", []).append(
                x[0].transpose(0, 1).flatten(1)
            )
        return sdpa_attention_forward(module, *given, **rest)

    transformers.AttentionInterface.register("watched", attend)
    config = transformers.AutoConfig.from_pretrained(base)
    del config.quantization_config
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="watched"
        )
    missing = model.eval().load_state_dict(tensors, strict=False).missing_keys
    assert set(missing) <= {"lm_head.weight"}, missing
    for module in modules:
        keep = seen.setdefault(module, []).append
        model.get_submodule(module).register_forward_pre_hook(lambda _, x, keep=keep: keep(x[0][0]))
    with torch.no_grad():
        for ids in token_rows(transformers.AutoTokenizer.from_pretrained(base), Random(0), 2):
            model.base_model(torch.tensor([ids]), use_cache=False)
    return {name: torch.cat(pieces) for name, pieces in seen.items()}
