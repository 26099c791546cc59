"""The types of types.toml, each with the class that it is built as."""

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

FACTS = tomllib.loads(Path(__file__).with_name("types.toml").read_text("utf-8"))
_AUTO_CLASSES = {
    "text": ["MODEL_FOR_CAUSAL_LM"],
    "vision": ["MODEL_FOR_IMAGE_TEXT_TO_TEXT"],
    "audio": [
        "MODEL_FOR_SPEECH_SEQ_2_SEQ",
        "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM",
        "MODEL_FOR_MULTIMODAL_LM",
    ],
    "pooling": ["MODEL"],
}


@dataclass(frozen=True)
class Entry:
    name: str  # the model type, or TYPE-CLASS for a type's second entry
    kind: str
    model_type: str
    class_name: str = ""

    @property
    def model_class(self) -> Any:
        import transformers
        from transformers.models.auto import modeling_auto

        tables = (getattr(modeling_auto, f"{x}_MAPPING_NAMES") for x in _AUTO_CLASSES[self.kind])
        usual = (table[self.model_type] for table in tables if self.model_type in table)
        return getattr(transformers, self.class_name or next(usual))


@cache
def entries() -> dict[str, Entry]:
    found: dict[str, Entry] = {}
    for kind, words in FACTS["kinds"].items():
        for word in words.split():
            model_type, _, class_name = word.partition(":")
            name = f"{model_type}-{class_name}" if model_type in found else model_type
            found[name] = Entry(name, kind, model_type, class_name)
    return found


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Tables within tables are merged too."""
    both = (key for key in changes if all(isinstance(x.get(key), dict) for x in (base, changes)))
    return base | changes | {key: merged(base[key], changes[key]) for key in both}
