"""Load checkpoints in vLLM, and write what it did as JSON. vllm_client.py runs this.

It needs only vLLM, so that it runs under any Python that has it.
"""

import argparse
import json
import multiprocessing
import os
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import vllm
from PIL import Image
from vllm.config import PoolerConfig
from vllm.platforms import current_platform

SETTINGS = {
    "enforce_eager": True,
    "max_model_len": 512,
    "max_num_seqs": 2,
    "max_logprobs": -1,
    "kv_cache_memory_bytes": 256 << 20,
    "enable_prefix_caching": False,
    "skip_mm_profiling": True,
}
STORAGE = {"Int8": "int8", "Fp8": "fp8", "Fp4": "nvfp4", "Nvfp4": "nvfp4", "WNA16": "packed-int"}


def loaded_kv_scales(model: Any) -> dict[str, float]:
    """The scales that attention will really use, by layer number and kind."""
    scales = {}
    for module in model.modules():
        if hasattr(module, "_k_scale") and hasattr(module, "layer_name"):
            layer = next(part for part in module.layer_name.split(".") if part.isdigit())
            for kind in "qkv":
                scales[f"{layer}.{kind}"] = getattr(module, f"_{kind}_scale").item()
    return scales


def quantized_modules(model: Any) -> dict[str, str]:
    """How each module that was built quantized stores its weight."""
    found = {}
    for name, module in model.named_modules():
        methods = (getattr(module, x, None) for x in ("scheme", "loaded_method", "quant_method"))
        kind = type(next(filter(None, methods), None)).__name__
        if storage := next((STORAGE[part] for part in STORAGE if part in kind), None):
            has_blocks = getattr(module, "weight_block_size", None)
            found[name.removesuffix(".routed_experts")] = storage + "-block" * bool(has_blocks)
    return found


def in_order(rows: Any) -> list[list[float]]:
    return [[row[token].logprob for token in sorted(row)] for row in rows]


def hear(llm: Any, request: dict[str, Any]) -> dict[str, Any]:
    sound = {"audio": (np.array(request["sound"], np.float32), 16_000)}
    prompt = {
        "encoder_prompt": {"prompt": "", "multi_modal_data": sound},
        "decoder_prompt": {"prompt_token_ids": request["tokens"]},
    }
    (output,) = llm.generate(
        [prompt], vllm.SamplingParams(max_tokens=1, logprobs=-1, detokenize=False)
    )
    return {"logprobs": in_order(output.outputs[0].logprobs)}


def answer(llm: Any, request: dict[str, Any]) -> dict[str, Any]:
    if "sound" in request:
        return hear(llm, request)
    if task := request.get("pooling_task"):
        (pooled,) = llm.encode([request["prompt"]], pooling_task=task)
        return {"states": pooled.outputs.data.tolist()}
    sampling = vllm.SamplingParams(
        temperature=0,
        max_tokens=request.get("max_tokens", 1),
        prompt_logprobs=request.get("prompt_logprobs"),
        detokenize=request.get("prompt_logprobs") != -1,  # it would spell every token at each place
    )
    if "prompt" in request:
        (output,) = llm.generate([request["prompt"]], sampling)
    else:
        content = request["question"]
        if "image" in request:
            image = {"type": "image_pil", "image_pil": Image.open(request["image"])}
            content = [image, {"type": "text", "text": content}]
        (output,) = llm.chat([{"role": "user", "content": content}], sampling)
    rows = list(output.prompt_logprobs or [])[1:]
    return {
        "tokens": output.prompt_token_ids,
        "reply": output.outputs[0].text,
        "logprobs": in_order(rows),
    }


def run(job: dict[str, Any], settings: dict[str, Any], imported: Path) -> None:
    """What was learned before a failure is kept. `imported` gets the names of the modules."""
    with Path(job["log"]).open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    result: dict[str, Any] = {
        "version": vllm.__version__,
        "platform": current_platform.device_name,
        "kv_cache_dtype": settings.get("kv_cache_dtype", "auto"),
    }
    try:
        config = json.loads(Path(job["checkpoint"], "config.json").read_text(encoding="utf-8"))
        # vLLM would start one more Python to look at a class that is not yet imported.
        name, registry = config["architectures"][0], vllm.ModelRegistry
        for each in {
            name,
            "TransformersForCausalLM",
            "TransformersMoEForCausalLM",
        } & registry.models.keys():
            registry.register_model(each, registry.models[each].load_model_cls())
        settings = SETTINGS | settings | job["settings"]
        if "pooler_config" in settings:
            settings["pooler_config"] = PoolerConfig(**settings["pooler_config"])
        llm = vllm.LLM(job["checkpoint"], **settings)
        result["kv_scales"] = llm.apply_model(loaded_kv_scales)[0]
        result["quantized"] = llm.apply_model(quantized_modules)[0]
        result["answers"] = [answer(llm, request) for request in job["requests"]]
    except Exception as error:
        traceback.print_exc()
        result["error"] = f"{type(error).__name__}: {str(error)[:300]}"
    imported.write_text("\n".join(sys.modules), encoding="utf-8")
    Path(job["result"]).write_text(json.dumps(result), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", type=Path)
    parser.add_argument("--as-installed", action="store_true", help="use no stand-ins on a CPU")
    args = parser.parse_args()
    jobs = json.loads(args.jobs.read_text(encoding="utf-8"))
    settings = {}
    if current_platform.is_cpu() and not args.as_installed:
        import vllm_stand_ins

        settings = vllm_stand_ins.install()
    vllm.LLM  # noqa: B018  Its import is slow, and lazy: do it once, before forking.
    imported = args.jobs.with_name("imported.txt")
    imported.write_text("", encoding="utf-8")
    for job in jobs:
        # Importing takes most of a job's time, so later forks inherit what earlier ones needed.
        for name in imported.read_text(encoding="utf-8").split():
            with suppress(Exception):
                import_module(name)
        given = job, settings, imported
        process = multiprocessing.get_context("fork").Process(target=run, args=given)
        process.start()
        process.join()
        if not (result := Path(job["result"])).exists():  # a kernel has killed the process
            result.write_text(json.dumps({"error": "its process died"}), encoding="utf-8")


if __name__ == "__main__":
    main()
