"""Check that real vLLM loads a tiny, padded checkpoint of each family as qconvert meant it.

.venv/bin/python scripts/check_vllm_families.py PYTHON_WITH_VLLM

A case passes if vLLM quantizes exactly the modules that were written so, holds exactly our KV
scales, and predicts what qconvert's runtime does for a text and for an image. A control passes if
it does not.
"""

import argparse
import sys
import tempfile
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from family_cases import CASES, Case, write_broken, write_original, write_quantized
from torch import Tensor
from vllm_client import Job, ask_vllm, compare_modules, count_equal_kv_scales, run_here

from qconvert.calibration.bundled_images import calibration_image_rows
from qconvert.calibration.data.rows import image_row
from qconvert.calibration.image_samples import image_sample, load_processor
from qconvert.calibration.sample import Sample
from qconvert.checkpoint.read import open_checkpoint

QUESTION = "What is in this image? Describe it in a few words."
TEXT = [3 + n * n % 251 for n in range(1, 65)]
# Of `distance`. Two sound runs differ by this much: one flipped code changes the rest.
# On AVX2, vLLM's int8 kernel also saturates its sums.
TOLERANCE = {"nvfp4": 0.35, "int8": 0.25}
DEFAULT_TOLERANCE = 0.15


@dataclass(frozen=True)
class Prepared:
    case: Case
    original: Path
    sound: Path
    samples: list[Sample]
    job: Job


def prepare(case: Case, work: Path) -> Prepared:
    served = sound = original = write_original(case, work / f"{case.name}-source")
    if case.scheme:
        served = sound = write_quantized(case, original, work / case.name)
    if case.lost:
        served = write_broken(case, sound, work / f"{case.name}-broken")
    samples: list[Sample] = [TEXT]
    requests: list[dict[str, Any]] = [{"prompt": {"prompt_token_ids": TEXT}}]
    if case.has_tower:
        checkpoint, path = open_checkpoint(sound), work / f"{case.name}.png"
        picture = calibration_image_rows(3)[-1].images[0]
        picture.open(512).save(path)
        row, processor = image_row(picture, QUESTION), load_processor(checkpoint, False)
        samples.append(image_sample(row, processor, checkpoint, 0, open_reply=True))
        requests.append({"question": QUESTION, "image": str(path)})
    job = Job(served, [request | {"prompt_logprobs": -1} for request in requests])
    return Prepared(case, original, sound, samples, job)


def our_logits(folder: Path, samples: list[Sample]) -> list[Tensor]:
    model, finals = run_here(folder, samples)
    return [model.logits(final)[:-1] for final in finals]


def distance(logprobs: Tensor, logits: Tensor) -> float:
    """The mean relative error of the centred logits: 1.4 for an unrelated model."""
    theirs, ours = (x - x.mean(1, keepdim=True) for x in (logprobs, logits))
    errors = ((theirs - ours).norm(dim=1) / ours.norm(dim=1)).nan_to_num(torch.inf)
    return errors.mean().item()


def distances(served: dict[str, Any], folder: Path, samples: list[Sample]) -> list[float]:
    pairs = zip(served["answers"], our_logits(folder, samples), strict=True)
    return [distance(torch.tensor(answer["logprobs"]), logits) for answer, logits in pairs]


def judge(prepared: Prepared, served: dict[str, Any]) -> bool:
    case, samples = prepared.case, prepared.samples
    facts, faults = [], [served["error"]] if "error" in served else []
    if case.scheme and "quantized" in served:
        counts, wrong = compare_modules(prepared.sound, served)
        equal, scales = count_equal_kv_scales(prepared.sound, served)
        facts += [f"{counts} modules", f"{equal} of {scales} KV scales equal"]
        faults += wrong + ["it lost KV scales"] * (equal < scales)
    if "answers" in served and [x["tokens"] for x in served["answers"]] != samples:
        faults.append("its prompts have other tokens")
    elif "answers" in served:
        ours, original = (
            distances(served, x, samples) for x in (prepared.sound, prepared.original)
        )
        for name, found in (("qconvert", ours), ("the original", original)):
            facts.append(f"{', '.join(f'{x:.3f}' for x in found)} from {name}")
        if (max(ours) > TOLERANCE.get(str(case.scheme), DEFAULT_TOLERANCE)) != bool(case.lost):
            faults.append("the control went unseen" if case.lost else "it predicts otherwise")
    print(f"{'FAIL' if faults else 'ok  '} {case.name}: {'; '.join(facts + faults)}", flush=True)
    return not faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the path of a Python that has vLLM")
    parser.add_argument("--case", action="append", help="a glob, such as 'gemma3-*'")
    parser.add_argument("--keep", type=Path, help="a new folder for the checkpoints and logs")
    args = parser.parse_args()
    cases = [x for x in CASES if any(fnmatchcase(x.name, glob) for glob in args.case or "*")]
    if not cases:
        parser.error(f"the cases are {', '.join(case.name for case in CASES)}")
    with tempfile.TemporaryDirectory() as name:
        work = (args.keep or Path(name)).resolve()
        prepared = [prepare(case, work) for case in cases]
        results = ask_vllm(args.python, [each.job for each in prepared], work)
        passed = [judge(*pair) for pair in zip(prepared, results, strict=True)]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
