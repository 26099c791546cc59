"""Check that the rules' verdict is real vLLM's on a CPU, for sound and for altered checkpoints.

.venv/bin/python scripts/check_vllm_verdicts.py PYTHON_WITH_VLLM --models TINY_MODELS

vLLM runs as it is installed, with no stand-ins. It passes a sound checkpoint if it computes what
qconvert's runtime does, and an altered one if it computes what it did for the sound one. The rules
are `verify --static --target cpu` for its release. An `incomplete` is counted apart.
"""

import argparse
import json
import math
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from bench_verify import edits
from bench_verify.damaged import Copy, Damage, save_tensors
from bench_verify.edits import one_element
from check_vllm_types import Prepared, distance, prepare
from safetensors.torch import load_file
from vllm_client import ask_vllm, result_file

import qconvert

SHARD = "model.safetensors"
SOUND_TOLERANCE = 0.25  # of `distance`, as for int8 in check_vllm_families.py
SAME_TOLERANCE = 1e-3  # in nats: the same kernels on the same numbers


def _module(copy: Copy) -> str:
    """The first that is quantized."""
    return min(edits.names(copy, "*.weight_scale")).removesuffix(".weight_scale")


def _add(suffix: str) -> Damage:
    def damage(copy: Copy) -> None:
        copy.tensors[f"{_module(copy).rpartition('.')[0]}.{suffix}"] = torch.ones(64)

    return damage


def _widen(config: dict[str, Any]) -> None:
    config["hidden_size" if "hidden_size" in config else "n_embd"] += 128


# Some are faults, and some are harmless for some loaders. Only vLLM says which.
ALTERATIONS: dict[str, Damage] = {
    "nan-scale": lambda x: edits.change(f"{_module(x)}.weight_scale", one_element(math.nan))(x),
    "scale-missing": lambda x: edits.drop(f"{_module(x)}.weight_scale")(x),
    "scale-misnamed": lambda x: edits.rename(f"{_module(x)}.weight_", f"{_module(x)}.w_")(x),
    "quantized-but-ignored": edits.ignore("re:.*(o_proj|c_proj|dense|out_proj)$"),
    "scheme-dropped": edits.edit_json(edits.CONFIG, lambda x: x.pop("quantization_config")),
    "says-per-tensor": edits.setting(f"{edits.SCHEME}.weights.strategy", "tensor"),
    "config-wider": edits.edit_json(edits.CONFIG, _widen),
    "truncated": edits.rewrite(SHARD, lambda data: data[:-1000]),
    "stray-tensor": _add("stray.weight"),
    "rotary-buffer": _add("rotary_emb.inv_freq"),
    "unknown-argument": edits.setting(f"{edits.SCHEME}.weights.newer_key", 1),
    "unknown-config-key": edits.setting("newer_key", 1),
}
# A type of the sweep, its scheme and its KV cache. Each takes the next alterations in turn.
SAMPLE = [
    *("llama:int8", "qwen2:fp8-dynamic", "qwen3:int8:fp8", "mistral:fp8-block"),
    *("gemma2:int8", "gemma3_text:fp8-dynamic:fp8", "phi3:int8", "granite:fp8-dynamic"),
    *("olmo2:int8", "starcoder2:int8", "gpt_neox:int8", "gpt2:int8"),
    *("mixtral:int8", "qwen3_moe:fp8-block", "qwen2_moe:fp8-dynamic"),
    *("llama:nvfp4", "qwen3:nvfp4a16", "llama:fp8-dynamic:fp8"),
]


def sound(case: str, models: Path, work: Path, server: str) -> Prepared:
    """Written for the CPU, or for an H100 if the plan for the CPU fails."""
    name, scheme, cache = [*case.split(":"), "none"][:3]
    options: dict[str, Any] = {"server": server, "kv_cache": cache}
    planned = qconvert.plan(models / name, target="cpu", scheme=scheme, **options)
    options["target"] = "h100" if planned.verdict == "fail" else "cpu"
    return prepare(name, scheme, models, work, case.replace(":", "-"), **options)


def altered(base: Prepared, how: str) -> Prepared:
    source = base.job.checkpoint
    folder = source.with_name(f"{source.name}-{how}")
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("qconvert.json"))
    before = load_file(source / SHARD)
    copy = Copy(folder, source, dict(before), dict.fromkeys(before, SHARD))
    ALTERATIONS[how](copy)
    save_tensors(copy, before)
    return Prepared(folder.name, base.sample, replace(base.job, checkpoint=folder))


def by_vllm(case: Prepared, served: dict[str, Any], of_sound: dict[str, Any]) -> tuple[str, str]:
    if "error" in served:
        return "fail", served["error"].splitlines()[0][:110]
    (answer,) = served["answers"]
    if served is of_sound or "error" in of_sound:
        apart = distance(case, answer)
        return "pass" if apart <= SOUND_TOLERANCE else "fail", f"{apart:.3f} from qconvert"
    ours, theirs = (torch.tensor(x["answers"][0]["logprobs"]) for x in (served, of_sound))
    apart = (ours - theirs).abs().mean().item()
    return "pass" if apart <= SAME_TOLERANCE else "fail", f"{apart:.3g} from the sound one"


def by_rules(case: Prepared, server: str) -> tuple[str, str]:
    try:
        report = qconvert.verify(case.job.checkpoint, target="cpu", server=server, static=True)
    except qconvert.QconvertError as error:  # status 2, which no pipeline takes for a pass
        return "fail", f"refused: {error.message[-60:]}"
    return report.verdict, " ".join(x.code for x in report.findings if x.severity != "note")


def compare(group: list[Prepared], work: Path, server: str) -> Iterator[str]:
    """The first of the group is the sound one."""
    files = (result_file(x.job, work) for x in group)
    results = [json.loads(file.read_text(encoding="utf-8")) for file in files]
    for case, served in zip(group, results, strict=True):
        (real, seen), (ours, why) = by_vllm(case, served, results[0]), by_rules(case, server)
        outcome = f"both {real}" if ours == real else "open" if ours == "incomplete" else "DIFFER"
        print(f"{outcome:<10}{case.name}: vLLM {real} ({seen}); rules {ours} ({why})", flush=True)
        yield outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the path of a Python that has vLLM for CPUs")
    parser.add_argument("cases", nargs="*", default=SAMPLE, help="TYPE:SCHEME, or TYPE:SCHEME:fp8")
    parser.add_argument("--models", type=Path, required=True, help="the sweep's tiny models")
    parser.add_argument("--server", default="vllm==0.32", help="the release that it has")
    parser.add_argument("--alterations", type=int, default=2, help="how many to try on each case")
    parser.add_argument(
        "--keep", type=Path, help="a folder for the work; vLLM's answers are reused"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work, turns, groups = (args.keep or Path(name)).resolve(), cycle(ALTERATIONS), []
        for case in args.cases:
            base = sound(case, args.models, work, args.server)
            # Where even the sound one is refused, an alteration could show nothing.
            count = args.alterations * (by_rules(base, args.server)[0] != "fail")
            groups.append([base, *(altered(base, how) for how in islice(turns, count))])
        jobs = [x.job for group in groups for x in group if not result_file(x.job, work).exists()]
        if jobs:
            ask_vllm(args.python, jobs, work, as_installed=True)
        counts = Counter(x for group in groups for x in compare(group, work, args.server))
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    sys.exit(1 if counts["DIFFER"] else 0)


if __name__ == "__main__":
    main()
