"""Load a checkpoint in vLLM, and write what it did as JSON. check_vllm.py runs this.

It needs only vLLM, so that it runs under any Python that has it.
"""

import argparse
import json
from pathlib import Path
from typing import Any


def loaded_kv_scales(model: Any) -> dict[str, float]:
    """The scales that attention will really use, by layer number and kind."""
    scales = {}
    for module in model.modules():
        if hasattr(module, "_k_scale") and hasattr(module, "layer_name"):
            layer = next(part for part in module.layer_name.split(".") if part.isdigit())
            for kind in "qkv":
                scales[f"{layer}.{kind}"] = getattr(module, f"_{kind}_scale").item()
    return scales


def cpu_settings() -> dict[str, Any]:
    import torch
    from vllm.model_executor.kernels import linear
    from vllm.platforms import PlatformEnum

    # vLLM has an emulation of NVFP4, but does not offer it on a CPU.
    linear.register_linear_kernel(linear.EmulationNvFp4LinearKernel, PlatformEnum.CPU, "nvfp4")
    has_fp8_cache = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return {} if has_fp8_cache else {"kv_cache_dtype": "bfloat16"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("result", type=Path)
    parser.add_argument("--text", required=True, help="the text to score")
    parser.add_argument("--question", required=True)
    args = parser.parse_args()

    import vllm
    from vllm.platforms import current_platform

    settings = cpu_settings() if current_platform.is_cpu() else {}
    llm = vllm.LLM(
        args.checkpoint,
        enforce_eager=True,
        max_model_len=512,
        max_num_seqs=2,
        kv_cache_memory_bytes=256 << 20,
        **settings,
    )
    greedy = vllm.SamplingParams(temperature=0, max_tokens=10)
    (answer,) = llm.chat([{"role": "user", "content": args.question}], greedy)
    (scored,) = llm.generate([args.text], vllm.SamplingParams(max_tokens=1, prompt_logprobs=0))
    pairs = list(zip(scored.prompt_token_ids, scored.prompt_logprobs, strict=True))[1:]
    result = {
        "version": vllm.__version__,
        "platform": current_platform.device_name,
        "kv_cache_dtype": settings.get("kv_cache_dtype", "auto"),
        "reply": answer.outputs[0].text,
        "loss": -sum(logprobs[token].logprob for token, logprobs in pairs) / len(pairs),
        "kv_scales": llm.apply_model(loaded_kv_scales)[0],
    }
    args.result.write_text(json.dumps(result), encoding="utf-8")


if __name__ == "__main__":
    main()
