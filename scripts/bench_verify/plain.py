"""Would loading the checkpoint with transformers, and asking it a question, reveal the fault?

It does if one of these holds of the damaged copy, and not of its sound base: an exception; missing,
unexpected or mismatched keys; logits that are not finite; a greedy reply of 24 tokens that is
empty, is mostly token 0, has the same three tokens four times, or lacks "Paris".
"""

import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from .cases import append_row, chosen, read_rows
from .catalogue import FAULTS
from .corpus import MODELOPT, SOUND
from .damaged import damaged
from .files import read_json

PROMPT, WORD = "What is the capital of France, and what is it known for?", "Paris"
TOKENS = 24


@dataclass
class Outcome:
    symptoms: set[str] = field(default_factory=set)
    keys: set[str] = field(default_factory=set)
    reply: str = ""


def load(folder: Path) -> tuple[Any, set[str]]:
    config = read_json(folder / "config.json")
    # fp32 is for speed, but would hide an overflow.
    half = "float16" in (config.get("dtype"), config.get("torch_dtype"))
    options: dict[str, Any] = {"dtype": "float16" if half else "float32"}
    if "quantization_config" in config:
        options["quantization_config"] = transformers.CompressedTensorsConfig(run_compressed=False)
    vision = "vision_config" in config
    if vision:
        transformers.AutoProcessor.from_pretrained(folder)
    auto = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    model, info = auto.from_pretrained(folder, output_loading_info=True, **options)
    for parameter in model.parameters():
        if parameter.dtype == torch.bfloat16:  # NVFP4 is expanded to it, whatever was asked for
            parameter.data = parameter.data.to(getattr(torch, options["dtype"]))
    kinds = ("missing_keys", "unexpected_keys", "mismatched_keys")
    return model, {str(key) for kind in kinds for key in info[kind]}


def attempt(folder: Path) -> Outcome:
    found = Outcome()
    try:
        model, found.keys = load(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": PROMPT}], add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(
            **inputs,
            max_new_tokens=TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
    except Exception as error:
        return Outcome({"raises"}, found.keys, repr(error)[:300])
    ids = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    found.reply = tokenizer.decode(ids, skip_special_tokens=True)
    triples = Counter(zip(ids, ids[1:], ids[2:], strict=False))
    symptoms = {
        "not finite": not torch.cat(output.logits).isfinite().all(),
        "empty": not found.reply.strip(),
        "token 0": 2 * ids.count(0) > len(ids),
        "loop": max(triples.values(), default=0) >= 4,
        "wrong answer": WORD not in found.reply,
    }
    found.symptoms = {symptom for symptom, seen in symptoms.items() if seen}
    return found


def plain(corpus: Path, results: Path, only: list[str], shard: tuple[int, int]) -> None:
    """`revealed` is null where transformers cannot run even the sound base."""
    transformers.logging.set_verbosity_error()
    done, bases = read_rows(results), dict[str, Outcome]()
    for name in chosen(FAULTS, only, shard):
        if name in done:
            continue
        started, fault = time.monotonic(), FAULTS[name]
        if SOUND[fault.base].maker == MODELOPT:
            bases[fault.base] = Outcome({"raises"}, reply="transformers does not read this format")
        elif fault.base not in bases:
            bases[fault.base] = attempt(corpus / fault.base)
        base = found = bases[fault.base]
        if runs := "raises" not in base.symptoms:
            with damaged(fault, corpus) as copy:
                found = attempt(copy.folder)
        symptoms = sorted(found.symptoms - base.symptoms) + ["keys"] * bool(found.keys - base.keys)
        row = {"name": name, "revealed": bool(symptoms) if runs else None, "symptoms": symptoms}
        row |= {"reply": found.reply, "sound_reply": base.reply}
        append_row(results, row | {"seconds": round(time.monotonic() - started, 1)})
        shown = ", ".join(symptoms) or ("nothing shows" if runs else "the base does not run")
        print(f"{name}: {shown}: {found.reply!r}", flush=True)
