"""Check that a real vision model still names flat colours once quantized, tower and all.

.venv/bin/python scripts/check_vllm_vision.py PYTHON_WITH_VLLM FOLDER

A case passes if `verify` does, and if its probes and real vLLM both name each colour as the
original does. Checkpoints and reports stay in FOLDER, and a second run uses those that it finds.
"""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

from vllm_client import Job, ask_vllm, count_equal_kv_scales

import qconvert
from qconvert.calibration.image_probes import ImageProbe, image_probes
from qconvert.checkpoint.read import open_checkpoint

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TARGETS = {"fp8-dynamic": "sm120", "int8": "sm80", "nvfp4": "sm120"}
ONE_TILE = {"mm_processor_kwargs": {"do_image_splitting": False}}  # as in qconvert's own probes
FLATS = [probe for probe in image_probes() if probe.name.startswith("flat")]


def quantized(folder: Path, scheme: str, tower: bool) -> dict[str, Any]:
    saved = folder.with_suffix(".json")
    if not saved.exists():
        qconvert.quantize(
            MODEL,
            output=folder,
            scheme=scheme,
            method="nearest",
            target=TARGETS[scheme],
            quantize_vision=tower,
            samples=12,
            seq_len=256,
            no_verify=True,
            overwrite=True,
        )
        report = qconvert.verify(folder, reference=MODEL, samples=2, seq_len=128)
        saved.write_text(json.dumps(report.to_dict()), encoding="utf-8")
    return dict(json.loads(saved.read_text(encoding="utf-8")))


def request_for(probe: ImageProbe, work: Path) -> dict[str, Any]:
    path = work / f"{probe.answer}.png"
    probe.row.images[0].open(512).save(path)
    return {"question": probe.row.messages[0]["content"], "image": str(path), "max_tokens": 4}


def words(served: dict[str, Any]) -> list[str]:
    return [re.sub(r"\W", "", x["reply"]).lower() for x in served.get("answers", [])]


def judge(
    folder: Path, report: dict[str, Any], served: dict[str, Any], original: list[str]
) -> bool:
    flats = [x for x in report["answers"] if x["probe"].startswith("flat")]
    equal, scales = (0, 0) if "error" in served else count_equal_kv_scales(folder, served)
    passed = (
        report["verdict"] == "pass"
        and all(x["answer"] == x["reference_answer"] for x in flats)
        and words(served) == original
        and equal == scales
    )
    probes = ", ".join(f"{x['answer']} {x['probability']:.0%}" for x in flats)
    metrics = report["metrics"]
    print(
        f"{'ok  ' if passed else 'FAIL'} {folder.name}: {report['verdict']}, "
        f"KL {metrics['kl_mean']:.3f}, on images {metrics['image_kl_mean']:.3f}; {probes}; "
        f"vLLM: {served.get('error') or ', '.join(words(served))}, "
        f"{len(served.get('quantized', ()))} quantized modules, {equal} of {scales} KV scales equal"
    )
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the path of a Python that has vLLM")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scheme", action="append", choices=list(TARGETS))
    args = parser.parse_args()
    work = args.folder.resolve()
    work.mkdir(parents=True, exist_ok=True)
    reports = {
        folder: quantized(folder, scheme, tower)
        for scheme in args.scheme or TARGETS
        for tower in (False, True)
        for folder in [work / (scheme + "-tower" * tower)]
    }
    requests = [request_for(probe, work) for probe in FLATS]
    folders = [open_checkpoint(MODEL).fetch_side_files(), *reports]
    original, *results = ask_vllm(args.python, [Job(x, requests, ONE_TILE) for x in folders], work)
    if "error" in original:
        sys.exit(f"vLLM failed on the original: {original['error']}")
    print(f"The original, in vLLM {original['version']}: {', '.join(words(original))}")
    passed = [
        judge(folder, report, served, words(original))
        for (folder, report), served in zip(reports.items(), results, strict=True)
    ]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
