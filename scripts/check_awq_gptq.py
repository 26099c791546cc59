"""Quantize a model with AWQ's and GPTQ's own tools on a CPU, and verify what they wrote.

    .venv/bin/python scripts/check_awq_gptq.py MODEL FOLDER [--tools auto-round-awq autoawq ...]

auto-round comes with llm-compressor. AutoAWQ and GPTQModel want other libraries, so install each
with `pip install --target DIR`, and give that as `--path autoawq=DIR`. AutoAWQ needs transformers
4.51 there. Each tool runs in a process of its own.

The status is 1 unless every checkpoint passes and, where the tool has a decoder, ours
gives the same matrices. A checkpoint that is already in FOLDER is not made again.
"""

import argparse
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
ROWS = ROOT / "qconvert/calibration/text/calibration/prose.jsonl"
DECODED = "decoded.safetensors"  # the first block's matrices, as the tool itself decodes them
SAMPLES, LENGTH = 8, 128


def texts() -> list[str]:
    rows = map(json.loads, ROWS.read_text().splitlines())
    return [row["text"] for row in rows if "text" in row][:SAMPLES]


def tokens(model: str) -> list:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    return [tokenizer(x, return_tensors="pt").input_ids[:, :LENGTH] for x in texts()]


def auto_round(form: str, sym: bool, model: str, output: Path, group: int) -> dict:
    from auto_round import AutoRound

    data = {"dataset": tokens(model), "nsamples": SAMPLES, "seqlen": LENGTH, "batch_size": 2}
    tool = AutoRound(model, bits=4, group_size=group, sym=sym, iters=4, device_map="cpu", **data)
    tool.quantize_and_save(str(work := output.with_suffix(".work")), format=form)
    next(work.rglob("config.json")).parent.rename(output)
    return {}


def autoawq(model: str, output: Path, group: int) -> dict:
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm
    from transformers import AutoTokenizer

    tool, tokenizer = (
        AutoAWQForCausalLM.from_pretrained(model),
        AutoTokenizer.from_pretrained(model),
    )
    settings = {"zero_point": True, "q_group_size": group, "w_bit": 4, "version": "GEMM"}
    rows = [x[0].tolist() for x in tokens(model)]
    tool.quantize(tokenizer, settings, calib_data=rows, max_calib_seq_len=LENGTH)
    tool.save_quantized(str(output))
    tokenizer.save_pretrained(output)
    layers = _first_block(tool.model)
    return {
        k: dequantize_gemm(x.qweight, x.qzeros, x.scales, 4, group).T for k, x in layers.items()
    }


def gptqmodel(settings: dict, model: str, output: Path, group: int) -> dict:
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # or it fails on two cores
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(
        bits=4, group_size=group, device="cpu", offload_to_disk=False, **settings
    )
    tool = GPTQModel.load(model, config)
    tool.quantize([{"input_ids": x[0]} for x in tokens(model)], backend=BACKEND.TORCH)
    tool.save(str(output))
    loaded = GPTQModel.load(str(output), device="cpu", backend=BACKEND.TORCH)
    return {k: x.dequantize_weight().T for k, x in _first_block(loaded.model).items()}


def _first_block(network: Any) -> dict:
    return {k: x for k, x in network.named_modules() if ".0." in k and hasattr(x, "qweight")}


# How each is made, and the newest vLLM that loads it.
TOOLS: dict[str, tuple[Any, str]] = {
    "auto-round": (partial(auto_round, "auto_round", True), "vllm"),
    "auto-round-gptq": (partial(auto_round, "auto_gptq", True), "vllm"),
    "auto-round-awq": (partial(auto_round, "auto_awq", False), "vllm"),
    "autoawq": (autoawq, "vllm"),
    "gptqmodel": (partial(gptqmodel, {}), "vllm"),
    "gptqmodel-desc-act": (partial(gptqmodel, {"desc_act": True}), "vllm==0.29"),
    "gptqmodel-asym": (partial(gptqmodel, {"sym": False}), "vllm==0.21"),
    "gptqmodel-v2": (partial(gptqmodel, {"sym": False, "format": "gptq_v2"}), "vllm==0.21"),
}


def make(tool: str, model: str, output: Path, group: int) -> None:
    from safetensors.torch import save_file

    decoded = TOOLS[tool][0](model, output, group)
    save_file({k: x.contiguous() for k, x in decoded.items()}, output.with_suffix(f".{DECODED}"))


def judge(tool: str, model: str, output: Path, samples: int) -> bool:
    from safetensors.torch import load_file

    import qconvert
    from qconvert.checkpoint.read import open_checkpoint
    from qconvert.checkpoint.tensors import read_tensor
    from qconvert.planning.source_model import read_original

    view, _ = read_original(open_checkpoint(output))
    theirs = load_file(output.with_suffix(f".{DECODED}"))
    ours = {k: read_tensor(view, f"{k}.weight").float() for k in theirs}
    off = max(((ours[k] - x).norm() / ours[k].norm() for k, x in theirs.items()), default=0)
    server = TOOLS[tool][1]
    options: dict[str, Any] = {"target": "a100", "server": server, "samples": samples}
    dtype = "float16" if server == "vllm==0.21" else "auto"  # ExLlama has no other
    report = qconvert.verify(output, reference=model, dtype=dtype, **options)
    decoder = f"decoders {off:.1e} apart" if theirs else "no decoder"
    print(f"{tool}: {report.verdict}, KL {report.metrics.get('kl_mean')}, {decoder}")
    for finding in report.findings:
        print(f"  {finding.severity} {finding.code}: {finding.message}")
    return report.verdict == "pass" and off < 2**-8  # the rounding of bf16


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS)[:3])
    parser.add_argument("--path", action="append", default=[], metavar="LIBRARY=DIR")
    parser.add_argument("--group", type=int, default=64)
    parser.add_argument("--samples", type=int, default=8, help="to verify on")
    parser.add_argument("--make", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    paths = {name: str(Path(x).resolve()) for name, x in (x.split("=", 1) for x in args.path)}
    model = str(Path(args.model).resolve()) if Path(args.model).exists() else args.model
    folder, results = args.folder.resolve(), []
    folder.mkdir(parents=True, exist_ok=True)
    for tool in args.tools:
        output = folder / tool
        if args.make:
            make(tool, model, output, args.group)
            continue
        if not output.exists():
            path = paths.get(tool.partition("-")[0], "")
            own = [model, str(folder), "--group", str(args.group), "--tools", tool, "--make"]
            command, env = [sys.executable, __file__, *own], os.environ | {"PYTHONPATH": path}
            subprocess.run(command, env=env, cwd=folder, check=True)  # GPTQModel leaves logs there
        results.append(judge(tool, model, output, args.samples))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
