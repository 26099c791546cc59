"""Check that real vLLM loads qconvert's output for the sweep's types, or for pretrained models.

.venv/bin/python scripts/check_vllm_types.py PYTHON_WITH_VLLM --models TINY_MODELS gpt_oss ORG/NAME

A model passes if vLLM quantizes exactly the modules that were written so, holds exactly our KV
scales, and computes what qconvert's runtime does: logits, or an encoder's hidden states. Only the
decoder is tried, with text or, where it listens to an encoder, with a tone.
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoFeatureExtractor, AutoTokenizer
from vllm_client import Job, ask_vllm, compare_modules, count_equal_kv_scales, run_here

import qconvert
from qconvert.calibration.sample import MediaSample, Sample
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checks.contents import read_contents

TEXT = (
    "The river had been rising for three days, and by Friday the ferry no longer ran. People on "
    "the far bank walked to the old bridge, which took them an hour."
)
RATE = 16_000
TOLERANCE = 0.15  # of the median distance; a token that rounding sends to another expert is far off


@dataclass(frozen=True)
class Prepared:
    name: str
    sample: Sample
    job: Job


def prepare(
    name: str, scheme: str, models: Path, work: Path, label: str = "", **given: Any
) -> Prepared:
    """`given` are further options of `quantize`."""
    is_tiny = (models / name).is_dir()
    source = models / name if is_tiny else name
    folder = work / (label or name).replace("/", "--")
    options: dict[str, Any] = {"method": "nearest", "samples": 1, "seq_len": 32, "overwrite": True}
    # A pretrained model is not calibrated: that would take most of the time.
    options |= {"kv_cache": "auto" if is_tiny else "none", "no_verify": True, "target": "h100"}
    report = qconvert.quantize(source, output=folder, scheme=scheme, **options | given)
    if report.verdict == "fail":
        sys.exit(f"{name}: {report.findings}")
    _suit_cpu(folder / "config.json")
    layout = read_contents(open_checkpoint(folder)).layout
    sample: Sample = AutoTokenizer.from_pretrained(folder)(TEXT)["input_ids"]
    request: dict[str, Any] = {"prompt": {"prompt_token_ids": sample}}
    settings: dict[str, Any] = {"max_model_len": 256}
    if layout.blueprint.encoded:
        sample, request = _listening(folder)
        settings["max_num_batched_tokens"] = 4096  # all that the encoder gives, at once
    elif layout.head:
        request["prompt_logprobs"] = -1
        settings |= {"language_model_only": True} if layout.blueprint.multimodal else {}
    else:
        request["pooling_task"], settings["runner"] = "token_embed", "pooling"
        settings["pooler_config"] = {"task": "token_embed"}
    return Prepared(label or name, sample, Job(folder, [request], settings))


def _original(quantized: Prepared, models: Path) -> Prepared:
    copy = quantized.job.checkpoint.with_name(name := f"{quantized.name}-original")
    shutil.copytree(models / quantized.name, copy, dirs_exist_ok=True)
    _suit_cpu(copy / "config.json")
    return Prepared(name, quantized.sample, replace(quantized.job, checkpoint=copy))


def _suit_cpu(file: Path) -> None:
    """Chunks of attention must hold whole blocks of the cache."""
    text = file.read_text(encoding="utf-8")
    file.write_text(re.sub(r'("attention_chunk_size": )16\b', r"\g<1>128", text), encoding="utf-8")


def _listening(folder: Path) -> tuple[Sample, dict[str, Any]]:
    tone = np.sin(np.arange(RATE) * 0.1, dtype=np.float32) / 4
    extractor = AutoFeatureExtractor.from_pretrained(folder)
    features = extractor(tone, sampling_rate=RATE, return_tensors="pt")
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    ids = [config["decoder_start_token_id"]]
    return MediaSample(ids, dict(features)), {"sound": tone.tolist(), "tokens": ids}


def distance(prepared: Prepared, answer: dict[str, Any]) -> float:
    """The median relative error of the centred logits, or of the states at unit length."""
    model, (final,) = run_here(prepared.job.checkpoint, [prepared.sample])
    ours: Tensor
    if "states" in answer:
        pair = (torch.tensor(answer["states"]), final.float())
        theirs, ours = (x / x.norm(dim=1, keepdim=True) for x in pair)
    else:
        logprobs = torch.tensor(answer["logprobs"])
        logits = model.logits(final)[: len(logprobs), : logprobs.shape[1]]
        theirs, ours = (x - x.mean(1, keepdim=True) for x in (logprobs, logits))
    errors = ((theirs - ours).norm(dim=1) / ours.norm(dim=1)).nan_to_num(torch.inf)
    return errors.median().item()


def judge(prepared: Prepared, served: dict[str, Any]) -> bool:
    folder = prepared.job.checkpoint
    facts, faults = [], [served["error"]] if "error" in served else []
    if "quantized" in served and "quantization_config" in open_checkpoint(folder).config:
        counts, wrong = compare_modules(folder, served)
        equal, scales = count_equal_kv_scales(folder, served)
        facts += [f"{counts} modules", f"{equal} of {scales} KV scales equal"]
        faults += wrong + ["it lost KV scales"] * (equal < scales)
    for answer in served.get("answers", ()):
        facts.append(f"{(found := distance(prepared, answer)):.3f} from qconvert")
        faults += ["it computes otherwise"] * (found > TOLERANCE)
    print(
        f"{'FAIL' if faults else 'ok  '} {prepared.name}: {'; '.join(facts + faults)}", flush=True
    )
    return not faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the path of a Python that has vLLM")
    parser.add_argument("names", nargs="+", help="types of the sweep, folders, or ids on the Hub")
    parser.add_argument("--scheme", default="fp8-dynamic")
    about = "serve the tiny original too, to show how far the two runtimes differ without rounding"
    parser.add_argument("--original", action="append", default=[], metavar="TYPE", help=about)
    parser.add_argument(
        "--models", type=Path, default=Path(), help="the folder of the sweep's tiny models"
    )
    parser.add_argument("--keep", type=Path, help="a folder for the checkpoints and logs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work = (args.keep or Path(name)).resolve()
        prepared = [prepare(x, args.scheme, args.models, work) for x in args.names]
        prepared += [_original(x, args.models) for x in prepared if x.name in args.original]
        results = ask_vllm(args.python, [each.job for each in prepared], work)
        passed = [judge(*pair) for pair in zip(prepared, results, strict=True)]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
