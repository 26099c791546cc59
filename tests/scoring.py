"""Questions and harness tasks for the tiny models, whose answers are what the models do say."""

import json

import yaml

PROMPTS = ["Is it far?", "Name a colour.", "2 + 2 =", "Why?", "Where is the station, please?", "Hi"]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def greedy(engine, ids, length):
    """transformers' own reply, and whether the limit cut it."""
    tokens = [token for token, _ in engine.write(tuple(ids), length)]
    is_cut = engine.tokenizer.eos_token_id not in tokens
    return engine.tokenizer.decode(tokens, skip_special_tokens=True), is_cut


def chat_reply(engine, prompt, length):
    turns = [{"role": "user", "content": prompt}]
    ids = engine.tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    return greedy(engine, ids, length)[0]


def write_task(folder, name, rows, text="", **keys):
    """`text` is further YAML. Its data is named as from its own folder."""
    write_rows(folder / f"{name}.jsonl", rows)
    config = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": f"{name}.jsonl"}},
        "test_split": "test",
        "doc_to_text": "Q: {{question}}\nA:",
        **keys,
    }
    (path := folder / f"{name}.yaml").write_text(yaml.safe_dump(config) + text)
    return path


def metrics(*names, **more):
    return [{"metric": x, "aggregation": "mean", "higher_is_better": True, **more} for x in names]


def choice_task(folder, name="choices", text="", **keys):
    options = [["yes", "no", "maybe so"], ["A", "B", "C"]]
    rows = [
        {"question": x, "options": options[at % 2], "label": at % 3} for at, x in enumerate(PROMPTS)
    ]
    settings = {
        "output_type": "multiple_choice",
        "doc_to_choice": "options",
        "doc_to_target": "label",
        "metric_list": metrics("acc", "acc_norm"),
    }
    return write_task(folder, name, rows, text, **settings | keys)
