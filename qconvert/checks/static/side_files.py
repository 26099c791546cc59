"""The small files that a server reads beside the weights, each read once. No transformers."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from qconvert.checkpoint.json_files import loosely, read_json, read_table, read_text
from qconvert.checkpoint.loader_files import IMAGE_PROCESSOR, PROCESSOR, VIDEO_PROCESSOR
from qconvert.checkpoint.read import Checkpoint
from qconvert.errors import QconvertError
from qconvert.models.sections import text_section

GENERATION = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"

_SPECIAL_TOKENS = "special_tokens_map.json"
_TABLES = (TOKENIZER, "vocab.json")
_SETTINGS = (
    *(GENERATION, TOKENIZER_CONFIG, IMAGE_PROCESSOR, VIDEO_PROCESSOR, PROCESSOR),
    *(_SPECIAL_TOKENS, "added_tokens.json", "chat_template.json", "hf_quant_config.json"),
)
_TEXTS = (TEMPLATE, TOOL_TEMPLATE, "merges.txt")


@dataclass(frozen=True)
class SideFiles:
    """`unreadable` says, for each file that is there but of no use, why."""

    checkpoint: Checkpoint
    objects: dict[str, dict[str, Any]] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)

    def has(self, file: str) -> bool:
        return file in self.checkpoint.location.files

    def json(self, file: str) -> dict[str, Any]:
        return self.objects.get(file, {})

    @cached_property
    def templates(self) -> dict[str, str]:
        """The chat templates by file, first the one that transformers' tokenizer takes."""
        found = {TEMPLATE: self.texts.get(TEMPLATE)}
        for file in (TOKENIZER_CONFIG, "chat_template.json", PROCESSOR):
            given = self.json(file).get("chat_template")
            found[file] = _named(given, "default") if isinstance(given, list) else given
        if TEMPLATE in self.texts:  # even an empty one overrides it
            del found[TOKENIZER_CONFIG]
        return {file: x.strip() for file, x in found.items() if isinstance(x, str) and x.strip()}

    @cached_property
    def tool_template(self) -> str | None:
        """The one that a request with tools gets, if that is another."""
        if TEMPLATE in self.texts or TOOL_TEMPLATE in self.texts:
            return self.texts.get(TOOL_TEMPLATE)
        return _named(loosely(self.json(TOKENIZER_CONFIG), "chat_template", list), "tool_use")

    @cached_property
    def added_tokens(self) -> dict[str, dict[str, Any]]:
        """By their text, each with its `id`, and whether it is `special`."""
        decoder = loosely(self.json(TOKENIZER_CONFIG), "added_tokens_decoder", dict)
        tokens = [
            token | {"id": int(key)}
            for key, token in decoder.items()
            if isinstance(token, dict) and key.isdecimal() and len(key) < 10
        ]
        tokens += loosely(self.json(TOKENIZER), "added_tokens", list)
        return {
            token["content"]: token
            for token in tokens
            if isinstance(token, dict)
            and isinstance(token.get("content"), str)
            and type(token.get("id")) is int
        }

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        """Empty where it is only in a sentencepiece or tiktoken file."""
        given = loosely(self.json(TOKENIZER), "model", dict).get("vocab", self.json("vocab.json"))
        if isinstance(given, list):  # Unigram: pairs of a piece and its score
            given = {str(x[0]): at for at, x in enumerate(given) if isinstance(x, list) and x}
        if not given or not isinstance(given, dict):
            return {}
        ids = {token: at for token, at in given.items() if type(at) is int}
        return ids | {text: token["id"] for text, token in self.added_tokens.items()}

    def special_token(self, key: str) -> str | None:
        """The text of `eos_token`, say."""
        given = self.json(TOKENIZER_CONFIG).get(key) or self.json(_SPECIAL_TOKENS).get(key)
        text = given.get("content") if isinstance(given, dict) else given
        return text if isinstance(text, str) else None

    @property
    def generation(self) -> dict[str, Any]:
        """Without a file of their own, vLLM takes these settings from config.json."""
        config = self.checkpoint.config
        at_top = {key: value for key, value in config.items() if value is not None}
        return self.objects.get(GENERATION, text_section(config) | at_top)


def _named(templates: list[Any], name: str) -> str | None:
    found = (x.get("template") for x in templates if isinstance(x, dict) and x.get("name") == name)
    return next((template for template in found if isinstance(template, str)), None)


def read_side_files(checkpoint: Checkpoint) -> SideFiles:
    files = SideFiles(checkpoint)
    for file in filter(files.has, (*_TABLES, *_SETTINGS, *_TEXTS)):
        path = checkpoint.location.path(file)  # a failed download is not the checkpoint's fault
        try:
            if file in _TEXTS:
                files.texts[file] = read_text(path)
            else:
                files.objects[file] = read_table(path) if file in _TABLES else read_json(path)
        except QconvertError as error:
            files.unreadable[file] = error.message.replace(str(path), file)
    return files
