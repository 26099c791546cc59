"""Our own checkpoints, some from a copy of the source that computes the same with other weights."""

import tempfile
from pathlib import Path

import torch

import qconvert

from .corpus import Sound
from .files import read_tensors, write_variant

READERS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
}
ODD_WIDTH = 1560  # 520 on each of three ranks, which cuts a group of 16


def layers_of(names: list[str]) -> list[str]:
    return [name.partition("mlp.")[0] for name in names if name.endswith("down_proj.weight")]


def permute_and_smooth(source: Path, output: Path) -> None:
    """Exactly: the factors are powers of two."""
    tensors = read_tensors(source)
    torch.manual_seed(0)

    def factors(count: int) -> torch.Tensor:
        return (2.0 ** torch.randint(-1, 2, (count,))).bfloat16()

    for layer in layers_of(list(tensors)):
        for norm, readers in READERS.items():
            factor = factors(len(tensors[f"{layer}{norm}.weight"]))
            tensors[f"{layer}{norm}.weight"] = tensors[f"{layer}{norm}.weight"] / factor
            for reader in readers:
                tensors[f"{layer}{reader}.weight"] = tensors[f"{layer}{reader}.weight"] * factor
        gate, up, down = (f"{layer}mlp.{part}_proj.weight" for part in ("gate", "up", "down"))
        order, factor = torch.randperm(len(tensors[up])), factors(len(tensors[up]))
        tensors[gate] = tensors[gate][order]
        tensors[up] = tensors[up][order] / factor[:, None]
        tensors[down] = tensors[down][:, order] * factor
    write_variant(source, output, tensors)


def widen(source: Path, output: Path) -> None:
    """With zeros, to a width that needs padding: the source's own suits every kernel."""
    tensors = read_tensors(source)
    for layer in layers_of(list(tensors)):
        for part in ("gate", "up", "down"):
            name = f"{layer}mlp.{part}_proj.weight"
            extra = ODD_WIDTH - max(tensors[name].shape)
            sides = (0, extra) if part == "down" else (0, 0, 0, extra)
            tensors[name] = torch.nn.functional.pad(tensors[name], sides)
    write_variant(source, output, tensors, intermediate_size=ODD_WIDTH)


def make(sound: Sound, source: Path, output: Path) -> None:
    with tempfile.TemporaryDirectory() as work:
        for word, rewrite in (("permuted", permute_and_smooth), ("padded", widen)):
            if word in sound.method:
                rewrite(source, Path(work, word))
                source = Path(work, word)
        report = qconvert.quantize(
            source,
            output=output,
            target=sound.target,
            tp=sound.tp,
            scheme=sound.scheme,
            method="nearest",
            samples=12,
            seq_len=256,
            no_verify=True,
        )
    if report.verdict == "fail":
        raise RuntimeError(report.findings)
    (output / "qconvert.json").unlink()  # ours get no help that others' lack
