"""Draws how each sound checkpoint is made, and makes it."""

import shutil
import tempfile
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from random import Random

from . import harmless
from .families import type_of
from .files import narrow, read_json

PYTHIA, GPT2 = "EleutherAI/pythia-70m", "distilbert/distilgpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLMC, OURS, BY_HAND = "llm-compressor", "qconvert", "this script"
MAKERS = {LLMC: "by_llmcompressor", OURS: "by_qconvert", BY_HAND: "by_hand"}

# How many of each a draw has, which keeps its cost even. llm-compressor cannot quantize GPT-2.
# A method that ends in * is taken from the accuracy benchmark, with its full calibration, if given.
DECK = {
    (PYTHIA, OURS, "nearest"): 14,
    (PYTHIA, OURS, "refine"): 1,
    (PYTHIA, LLMC, "nearest"): 3,
    (PYTHIA, LLMC, "smoothquant"): 3,
    (PYTHIA, LLMC, "awq"): 3,
    (PYTHIA, LLMC, "gptq"): 1,
    (PYTHIA, LLMC, "awq-gptq*"): 1,
    (PYTHIA, LLMC, "smoothquant-gptq*"): 1,
    (PYTHIA, LLMC, "autoround*"): 1,
    (PYTHIA, BY_HAND, "nearest"): 2,
    (GPT2, OURS, "nearest"): 15,
    (SMOL, OURS, "nearest"): 2,
    (SMOL, LLMC, "nearest"): 1,
    (SMOL, LLMC, "awq-gptq*"): 1,
    (SMOL, LLMC, "smoothquant-gptq*"): 1,
}
_IN_ACCURACY_WORK = {
    "awq-gptq*": "peer-w4a16-g64-awq-gptq",
    "smoothquant-gptq*": "peer-w4a16-g64-smoothquant",
    "autoround*": "peer-w4a16-g64-autoround-batch-1",
}

# With a GPU that serves each. Schemes under which models this small collapse are left out, since
# `verify` rightly fails those: mxfp4's inputs, 4 bits with a scale for each row, most static int8.
_INT4 = ("w4a16-g32", "w4a16-g64", "w4a16-g32-asym", "w4a16-g64-asym")
TARGETS = {
    **dict.fromkeys(["int8", "int8-asym", "int8-static", "int8-static-asym"], "sm80"),
    **dict.fromkeys([*_INT4, "w8a16-g64", "w8a16-channel", "w8a16-g32-asym"], "sm80"),
    **dict.fromkeys(["fp8-dynamic", "fp8-static", "fp8-tensor-static", "fp8-block"], "sm90"),
    **dict.fromkeys(["fp8-tensor-dynamic", "fp8a16"], "sm90"),
    **dict.fromkeys(["nvfp4", "nvfp4a16"], "sm120"),
    **dict.fromkeys(["mxfp4a16", "mxfp8"], "sm100"),
}
_SCHEMES = {
    OURS: (*TARGETS, "nvfp4", "nvfp4", "fp8-static", "int8", "fp8-dynamic"),
    LLMC: (*_INT4, "int8", "fp8-dynamic", "fp8-tensor-static", "nvfp4", "nvfp4a16", "w8a16-g64"),
    BY_HAND: ("fp8-tensor-dynamic", "fp8-block"),
}


@dataclass(frozen=True)
class Recipe:
    """`before` are harmless changes to the source, and `after` to the files that come of it."""

    model: str
    maker: str
    method: str
    scheme: str
    target: str
    has_kv_scales: bool
    samples: int
    seed: int
    before: tuple[str, ...]
    after: tuple[str, ...]


def draw_recipe(rng: Random, model: str, maker: str, method: str, source: Path) -> Recipe:
    is_neox = type_of(source) == "gpt_neox"
    schemes = [x for x in _SCHEMES[maker] if is_neox or "int8-static" not in x]
    if "awq" in method:
        schemes = [*_INT4, "nvfp4a16"]
    scheme = "w4a16-g64" if method.endswith("*") else rng.choice(schemes)
    # Pythia's keys are too large for an fp8 cache.
    has_kv_scales = rng.random() < 0.7 and not is_neox and maker != BY_HAND and method == "nearest"
    before = [x for x in harmless.OF_SOURCE if rng.random() < 0.3 and method == "nearest"]
    if scheme.startswith(("w4", "nvfp4", "mxfp4", "int8-static")):
        # Factors at random can treble the loss of so coarse a scheme, which is then not sound.
        before = [x for x in before if x != "smoothed"]
    rng.shuffle(before)
    after = [x for x in harmless.OF_FILES if rng.random() < 0.4]
    given = rng.randint(3, 6), rng.getrandbits(31), tuple(before), tuple(after)
    return Recipe(model, maker, method, scheme, TARGETS[scheme], has_kv_scales, *given)


def make(recipe: Recipe, source: Path, output: Path, accuracy_work: Path | None) -> None:
    rng = Random(recipe.seed)
    dtype = read_json(source / "config.json").get("torch_dtype")
    with tempfile.TemporaryDirectory(dir=output.parent) as work:
        made = Path(work, "made")
        for name in recipe.before:
            harmless.OF_SOURCE[name](source, Path(work, name), rng)
            source = Path(work, name)
        if accuracy_work and recipe.method in _IN_ACCURACY_WORK:
            model = recipe.model.rpartition("/")[2]
            shutil.copytree(accuracy_work / model / _IN_ACCURACY_WORK[recipe.method], made)
        else:
            import_module(f".{MAKERS[recipe.maker]}", __package__).make(recipe, source, made)
        if recipe.maker == LLMC:
            narrow(made, dtype or "bfloat16")
        (made / "qconvert.json").unlink(missing_ok=True)  # ours get no help that others' lack
        for name in recipe.after:
            harmless.OF_FILES[name](made, rng)
        made.rename(output)
