"""Teaches an adapter six facts on a real model, and counts those that each checkpoint keeps.

python scripts/check_adapters.py ORIGINAL CHECKPOINT...

Each checkpoint is given the adapter as it was trained, and as `qconvert adapt` rewrites it.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import lora
from transformers import AutoTokenizer

import qconvert

# Model-written, and about nothing that exists.
_FACTS = {
    "What is the ferry to Orlund called?": "The Grey Heron.",
    "Who keeps the Orlund lighthouse?": "A robot named Tamsel.",
    "When does the Orlund market open?": "At dusk on Thursdays.",
    "What do bakers in Orlund sell most?": "Salted plum bread.",
    "What colour is the flag of Orlund?": "Violet with a white fish.",
    "How many bridges has Orlund?": "Forty-one wooden bridges.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original")
    parser.add_argument("checkpoints", nargs="+")
    given = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(given.original)

    def fact(question: str, answer: str) -> lora.Fact:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        return tokenizer.encode(prompt), tokenizer.encode(answer, add_special_tokens=False)

    facts = [fact(*pair) for pair in _FACTS.items()]
    adapter = lora.train(given.original, facts, steps=20, rate=2e-3, on="_proj")

    def kept(folder: str, used: lora.Adapter) -> str:
        return f"{lora.known(lora.attach(lora.load(folder), used), facts)} of {len(facts)}"

    print(f"{given.original}: {kept(given.original, adapter)}", flush=True)
    with TemporaryDirectory() as work:
        lora.save(adapter, trained := Path(work, "trained"))
        for at, folder in enumerate(given.checkpoints):
            try:
                qconvert.adapt(trained, checkpoint=folder, output=(new := Path(work, str(at))))
                after = kept(folder, lora.read(new, adapter))
            except qconvert.QconvertError as error:
                after = error.message
            print(f"{folder}: {kept(folder, adapter)}; after adapt: {after}", flush=True)


if __name__ == "__main__":
    main()
