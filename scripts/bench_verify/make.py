"""Builds the corpus of sound checkpoints."""

import shutil
import subprocess
import sys
import time
import traceback
from fnmatch import fnmatch
from importlib import import_module
from itertools import groupby
from pathlib import Path

from .corpus import (
    BY_HAND,
    LLMC,
    MODELOPT,
    OURS,
    SMOL,
    SOUND,
    UNROUTED,
    Sound,
    reference_of,
    write_manifest,
)
from .files import read_tensors, write_shard

ROOT = Path(__file__).parents[2]
MAKERS = {
    LLMC: "by_llmcompressor",
    MODELOPT: "by_modelopt",
    OURS: "by_qconvert",
    BY_HAND: "by_hand",
}


def make_reference(folder: Path, work: Path) -> None:
    sys.path.insert(0, str(ROOT / "tests"))
    # Wider heads, so that k and v fill a block of 128 rows.
    text = {"head_dim": 64} if folder.name == "qwen3_moe" else {}
    import_module("families").make_family(work, folder.name, text=text)
    if folder.name == "deepseek_v3":
        tensors = read_tensors(work)
        tensors["model.layers.1.mlp.gate.e_score_correction_bias"][UNROUTED] = -10
        write_shard(work / "model.safetensors", tensors)
    folder.parent.mkdir(exist_ok=True)
    work.rename(folder)


def make_one(sound: Sound, corpus: Path) -> None:
    started = time.process_time()
    work, source = corpus / f".{sound.name}", reference_of(sound, corpus)
    shutil.rmtree(work, ignore_errors=True)
    if sound.reference != SMOL and not source.exists():
        make_reference(source, work)
    import_module(f".{MAKERS[sound.maker]}", __package__).make(sound, source, work)
    work.rename(corpus / sound.name)
    write_manifest(corpus)
    print(f"made {sound.name} in {time.process_time() - started:.0f} s of CPU", flush=True)


def make(corpus: Path, only: list[str], modelopt_python: str | None) -> int:
    """Returns how many are still missing."""
    corpus.mkdir(parents=True, exist_ok=True)
    wanted = [
        sound
        for name, sound in SOUND.items()
        if any(fnmatch(name, pattern) for pattern in only) and not (corpus / name).exists()
    ]
    for maker, batch in groupby(wanted, lambda sound: sound.maker):
        if maker == MODELOPT and modelopt_python:
            line = [modelopt_python, "-m", "scripts.bench_verify", "make", str(corpus)]
            subprocess.run([*line, *(f"--only={sound.name}" for sound in batch)], cwd=ROOT)
            continue
        for sound in batch:
            try:
                make_one(sound, corpus)
            except Exception:  # one tool's failure should not cost the others' checkpoints
                print(f"could not make {sound.name}\n{traceback.format_exc()}", flush=True)
    return sum(not (corpus / sound.name).exists() for sound in wanted)
