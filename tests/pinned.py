"""What qconvert does, through its public functions alone, with no wording, path or date in it.

test_pinned.py holds the part that every CPU repeats against pinned.json. To accept a change that
is meant, run `python tests/pinned.py`. scripts/compare_checkouts.py also compares the rest.
"""

import hashlib
import json
import sys
import tempfile
import zlib
from contextlib import suppress
from itertools import product
from pathlib import Path

import families
import numpy as np
import tiny
import torch
from safetensors.torch import load_file, save_file
from typer.main import get_command

import qconvert
from qconvert.cli import app

FILE = Path(__file__).with_suffix(".json")
SCHEMES = ("int8", "fp8-dynamic", "fp8-block", "nvfp4", "nvfp4a16")
TARGETS = ("sm75", "sm80", "sm89", "sm90", "sm100", "sm120", "sm121", "gfx90a", "gfx942", "cpu")
SERVERS = ("vllm==0.9.1", "vllm==0.11.2", "vllm==0.20.0", "vllm==0.35.0")
_UNPINNED = {
    *("message", "fix", "method_reason", "reason", "kernels", "skipped", "refine", "changed"),
    *("not_mended", "checkpoint", "reference", "model", "serve_command", "versions", "from"),
    *("device_name", "needs", "made_at", "created"),
}


def make_models(folder):
    made = {
        "llama": tiny.make_model(folder / "llama", intermediate_size=328),  # it needs padding
        "experts": families.make_family(folder / "experts", "qwen3_moe"),
        "vision": families.make_family(folder / "vision", "qwen2_5_vl"),
    }
    for shard in folder.glob("*/*.safetensors"):
        save_file({k: _fixed(k, x) for k, x in load_file(shard).items()}, shard, {"format": "pt"})
    return made


def _fixed(name, tensor):
    """torch's random floats differ between CPUs, and numpy's legacy integers never do."""
    draws = np.random.RandomState(zlib.crc32(name.encode())).randint(-512, 513, (3, tensor.numel()))
    values = torch.from_numpy(draws.sum(0) / 8192).reshape(tensor.shape)
    return (values + ("norm" in name)).to(tensor.dtype)


def facts(value):
    if isinstance(value, dict):
        is_kept = lambda key, x: key not in _UNPINNED or isinstance(x, int | float)  # noqa: E731
        return {k: facts(x) if is_kept(k, x) else None for k, x in value.items()}
    if isinstance(value, list | tuple):
        return list(map(facts, value))
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value


def brief(report):
    found = [f"{x.severity}[{x.code}] of {x.subject} x{x.count}" for x in report.findings]
    groups = [f"{x['scheme']} {x['mode']}" for x in report.plan["groups"] if x["mode"]]
    plan = [report.plan[key] for key in ("method", "kv_cache", "output_bytes", "tp_sizes")]
    return "; ".join(map(str, [report.verdict, *dict.fromkeys(groups), *plan, *found]))


def written(folder):
    digests = {x.name: hashlib.sha256(x.read_bytes()).hexdigest() for x in folder.glob("*.safe*")}
    return digests | {"quantization_config": tiny.read_config(folder)["quantization_config"]}


def flags():
    return {
        f"flags of {name}": {" ".join(x.opts): str(x.default) for x in verb.params}
        for name, verb in get_command(app).commands.items()
    }


def plans(models):
    cases = [
        *product(["llama"], ("auto", *SCHEMES), TARGETS, SERVERS[1::2], [2]),
        *product(["experts"], SCHEMES, ("sm80", "sm90", "sm120"), SERVERS, [1]),
        *product(["vision"], SCHEMES, ["sm120"], SERVERS[::3], [2]),
    ]
    return {
        f"plan {name} {scheme} {target} {server} tp{tp}": brief(
            qconvert.plan(models[name], scheme=scheme, target=target, server=server, tp=tp)
        )
        for name, scheme, target, server, tp in cases
    }


def data_free(models, folder):
    found = {}
    for name, scheme in product(models, (x for x in SCHEMES if x != "nvfp4")):
        options = {"scheme": scheme, "method": "nearest", "kv_cache": "none", "no_verify": True}
        output = folder / f"{name}-{scheme}"
        report = qconvert.quantize(models[name], target="sm90", tp=2, output=output, **options)
        found[f"bytes of {output.name}"] = written(output)
        found[f"report of {output.name}"] = facts(report.to_dict())
    return found


def calibrated(models, folder):
    """The bytes and the figures are those of this CPU."""
    cases = [
        *(("llama", x, "auto", {}) for x in SCHEMES),
        *(("llama", x, "refine", {}) for x in SCHEMES),
        ("llama", "nvfp4", "nearest", {"tp": 2}),
        ("llama", "auto", "auto", {"max_size": "420kB"}),
        ("llama", "int8", "gptq", {}),
        ("llama", "nvfp4", "gptq", {}),
        ("llama", "fp8-dynamic", "nearest", {"target": "gfx942"}),
        ("llama", "fp8-block", "nearest", {"target": "sm80"}),
        ("experts", "nvfp4", "refine", {}),
        ("experts", "int8", "auto", {"target": "sm80"}),
        ("vision", "fp8-dynamic", "auto", {"quantize_vision": True}),
    ]
    found = {}
    for number, (name, scheme, method, options) in enumerate(cases):
        output = folder / f"{number}-{name}-{scheme}-{method}"
        options = {"target": "sm120", "scheme": scheme, "method": method, **tiny.QUICK, **options}
        report = qconvert.quantize(models[name], output=output, **options)
        found[f"report of {output.name}"] = facts(report.to_dict())
        with suppress(FileNotFoundError):  # the report says why there is none
            found[f"bytes of {output.name}"] = written(output)
    for scheme in ("nvfp4a16", "fp8-dynamic"):
        output = folder / f"repaired-{scheme}"
        options = {"target": "sm120", "tp": 2, "kv_cache": "fp8", **tiny.QUICK}
        report = qconvert.repair(folder / f"llama-{scheme}", output=output, **options)
        found[f"report of {output.name}"] = facts(report.to_dict())
        found[f"bytes of {output.name}"] = written(output)
    return found


def observe(folder, with_calibration=False):
    models = make_models(folder / "models")
    found = flags() | plans(models) | data_free(models, folder)
    return json.loads(json.dumps(found | (calibrated(models, folder) if with_calibration else {})))


def dumps(found):
    """A line for each case, so that a diff shows which have changed."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in found.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        everything = sys.argv[1:]  # a file for it
        Path(*everything or [FILE]).write_text(dumps(observe(Path(work), bool(everything))))
