"""Teaches an adapter six facts on a real model, and counts those that each checkpoint keeps.

python scripts/check_adapters.py ORIGINAL CHECKPOINT...
"""

import argparse

import lora
from transformers import AutoTokenizer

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
    for folder in (given.original, *given.checkpoints):
        kept = lora.known(lora.attach(lora.load(folder), adapter), facts)
        print(f"{kept} of {len(facts)}  {folder}", flush=True)


if __name__ == "__main__":
    main()
