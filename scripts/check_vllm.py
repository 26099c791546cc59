"""Check that real vLLM serves what qconvert writes: several schemes, padded and not.

.venv/bin/python scripts/check_vllm.py PYTHON_WITH_VLLM

A case passes if vLLM answers a question, scores a text as `verify` does, and holds exactly our
k, v and q scales: it drops misnamed ones without a word.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from vllm_client import Job, ask_vllm, count_equal_kv_scales

import qconvert
from qconvert.calibration.data.sources import evaluation_rows
from qconvert.checkpoint.json_files import write_json
from qconvert.checkpoint.output.write import copy_side_files
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checkpoint.tensors import read_tensor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CUT_WIDTH = 1500  # suits no kernel, unlike the model's own 1536
QUESTION, ANSWER = "What is the capital of France?", "Paris"
# In nats for each token. Two sound runs differ by this little: one flipped code changes the rest.
TOLERANCE = {
    **dict.fromkeys(["int8", "fp8-dynamic", "w4a16-g64", "w4a16-g64-asym"], 0.05),
    **dict.fromkeys(["fp8-static", "fp8-tensor-static"], 0.05),
    **dict.fromkeys(["nvfp4", "int8-static-asym"], 0.15),
}


def cut_mlp(model: str, folder: Path) -> Path:
    source = open_checkpoint(model)
    tensors = {name: read_tensor(source, name) for name in source.specs}
    for name, tensor in tensors.items():
        if ".mlp." in name:
            tensors[name] = tensor.narrow(int("down_proj" in name), 0, CUT_WIDTH).contiguous()
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    copy_side_files(source, folder)
    write_json(folder / "config.json", source.config | {"intermediate_size": CUT_WIDTH})
    return folder


def check(python: str, source: str | Path, scheme: str, target: str, folder: Path) -> bool:
    tp = 1 if source == MODEL else 3
    qconvert.quantize(
        source,
        output=folder,
        scheme=scheme,
        target=target,
        tp=tp,
        method="nearest",
        samples=12,
        no_verify=True,
    )
    text = next(row.text for row in evaluation_rows(None, 8) if row.text)[:900]
    requests: list[dict[str, Any]] = [
        {"question": QUESTION, "max_tokens": 10},
        {"prompt": text, "prompt_logprobs": 0},
    ]
    (served,) = ask_vllm(python, [Job(folder, requests)], folder.parent)
    if "error" in served:
        sys.exit(f"vLLM failed on {folder.name}: {served['error']}")
    reply, rows = served["answers"][0]["reply"], served["answers"][1]["logprobs"]
    served_loss = -sum(row[0] for row in rows) / len(rows)
    data = folder.with_suffix(".txt")
    data.write_text(text, encoding="utf-8")
    cache = served["kv_cache_dtype"]
    report = qconvert.verify(folder, tp=1, data=data, kv_cache_dtype=cache, no_reference=True)
    loss = math.log(report.metrics["perplexity"])
    equal, scales = count_equal_kv_scales(folder, served)
    passed = (
        ANSWER in reply and abs(served_loss - loss) <= TOLERANCE[scheme] and equal == scales > 0
    )
    print(
        f"{'ok  ' if passed else 'FAIL'} {scheme}, "
        f"MLP {open_checkpoint(folder).config['intermediate_size']} ({folder.name}), "
        f"vLLM {served['version']} on {served['platform']}, cache {cache}: "
        f"loss {served_loss:.3f} (ours {loss:.3f}), {equal} of {scales} KV scales equal, "
        f"{reply!r}",
        flush=True,
    )
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the path of a Python that has vLLM")
    parser.add_argument("--target", default="sm120")
    parser.add_argument("--scheme", action="append", choices=list(TOLERANCE))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        sources: dict[str, str | Path] = {"whole": MODEL, "padded": cut_mlp(MODEL, work / "cut")}
        results = [
            check(args.python, source, scheme, args.target, work / f"{scheme}-{label}")
            for scheme in args.scheme or TOLERANCE
            for label, source in sources.items()
        ]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
