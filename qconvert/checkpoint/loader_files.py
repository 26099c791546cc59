"""Which files beside the weights a loader or the licence needs. Nothing is run to find out.

The loaders are transformers, sentence-transformers and vLLM.
"""

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from qconvert.checkpoint.card import CARD_FILE, ORIGINAL_CARD_FILE, read_metadata
from qconvert.checkpoint.json_files import loosely, read_text
from qconvert.checkpoint.location import Location
from qconvert.checkpoint.pooling_files import (
    LENGTH_SETTINGS,
    MODULES,
    PROMPTS,
    listed_modules,
    settings_of,
)
from qconvert.errors import QconvertError

TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
PROCESSOR = "processor_config.json"
IMAGE_PROCESSOR = "preprocessor_config.json"
VIDEO_PROCESSOR = "video_preprocessor_config.json"
AUDIO_PARTS = ("feature_extractor", "audio_processor")  # a processor has either name for it
PROCESSOR_SETTINGS = (PROCESSOR, IMAGE_PROCESSOR, VIDEO_PROCESSOR, "audio_tokenizer_config.json")
# Each says how the checkpoint that it came with is stored, so no new checkpoint takes it over.
STORAGE_SETTINGS = (
    *("config.json", "hf_quant_config.json"),
    *("quantize_config.json", "quant_config.json", "quantization_config.json"),
)
FOLDS_FILE = "qconvert.folds"  # no loader reads it, but `adapt` needs it wherever the shards go

_BY_NAME = {
    *(*TOKENIZER_SETTINGS, *PROCESSOR_SETTINGS, *STORAGE_SETTINGS),
    *("generation_config.json", "chat_template.jinja", "chat_template.json"),
    *(MODULES, PROMPTS, "router_config.json"),
}
# The `vocab_files_names` of transformers' tokenizers, and Mistral's.
_VOCABULARIES = {
    *("tokenizer.json", "vocab.json", "merges.txt", "vocab.txt", "tekken.json", "bpe.codes"),
    *("spiece.model", "spm.model", "spm_char.model", "source.spm", "target.spm", "dict.txt"),
    *("entity_vocab.json", "vocab-src.json", "vocab-tgt.json", "target_vocab.json", "emoji.json"),
    *("word_shape.json", "word_pronunciation.json", "normalizer.json", "byte_maps.json"),
    "prophetnet.tokenizer",
}
_VOCABULARY = re.compile(r"[^/]*(token|sentencepiece)[^/]*\.model(\.v\w+)?|[^/]*\.tiktoken")
_BY_PATTERN = re.compile(
    rf"{LENGTH_SETTINGS.pattern}"
    r"|additional_chat_templates/[^/]*\.jinja|custom_generate/(generate\.py|requirements\.txt)"
)
_OF_A_MODULE = re.compile(r"\w*config\.json|idf\.json|model\.safetensors|pytorch_model\.bin")
# The whole name in any case, or a word of it in capitals: `license_plates.txt` is data.
_LICENCE = re.compile(
    r"(?i:(third.?party.)?((un)?licen[cs]es?|copying|copyright|notices?|eula|use.policy))(\..*)?"
    r"|(LEGAL|PATENTS|TERMS|ATTRIBUTION)[A-Z_-]*(\..*)?"
    r"|(?!(?i:.*key)).*(LICEN[CS]E|Licen[cs]e|NOTICE|USE_POLICY|Use.Policy|Terms.of.Use).*"
)
_DOCUMENT = re.compile(r"|\.(txt|md|rst|pdf|html|docx|rtf|mit|bsd|lesser|apache.*|\d.*)", re.I)
# Code names these where it trains or converts, and no server runs that part.
_NEVER_BY_CODE = re.compile(
    r".*\.(jsonl|csv|tsv|parquet|arrow|log|env|pem|key|gguf|onnx|index\.json)|[^/]*\.safetensors"
    r"|(.*/)?(\.|pytorch_model|consolidated|adapter_|optimizer|scheduler|rng_state|train)[^/]*"
)
_FROM_IMPORT = re.compile(r"^[ \t]*from[ \t]+(\.*)([\w.]*)[ \t]+import[ \t]*(\([^)]*|.*)", re.M)
_IMPORT = re.compile(r"^[ \t]*import[ \t]+([\w.]+)", re.M)
_QUOTED = re.compile(r"""["'](?:\./|/)?([\w.+/-]{1,200})(?=["'])""")
_MOST_NAMED = 20


def is_read_by_name(file: str) -> bool:
    """A loader looks for it, though no other file names it."""
    return file in _BY_NAME or is_vocabulary(file) or bool(_BY_PATTERN.fullmatch(file))


def is_vocabulary(file: str) -> bool:
    return file in _VOCABULARIES or bool(_VOCABULARY.fullmatch(file))


def is_taken_unasked(file: str) -> bool:
    """It is needed whatever the other files say."""
    is_named = file in (CARD_FILE, ORIGINAL_CARD_FILE, FOLDS_FILE)
    return is_named or is_read_by_name(file) or is_licence(file)


def is_licence(file: str) -> bool:
    path = PurePosixPath(file)
    is_named = len(path.parts) <= 2 and _LICENCE.fullmatch(path.parts[0])
    return bool(is_named and _DOCUMENT.fullmatch(path.suffix))


def needed_files(location: Location, config: Mapping[str, Any]) -> list[str]:
    """But for the model's own shards, their index, and our record."""
    present = {x for x in location.files if not posixpath.basename(x).startswith(".")}
    needed = {x for x in present if is_taken_unasked(x)}
    for card in present & {CARD_FILE, ORIGINAL_CARD_FILE}:
        link = str(read_metadata(location.path(card)).get("license_link"))
        needed |= _usable([posixpath.normpath(link)], present)
    tokenizer = settings_of(location, "tokenizer_config.json")
    needed |= _usable(_tokenizer_files(tokenizer), present)
    if "processor_class" in tokenizer or present.intersection(PROCESSOR_SETTINGS):
        parts = {x.partition("/")[0] for x in present}  # a processor's second tokenizer, say
        needed |= _settings_in({x for x in parts if re.search("tokenizer|processor", x)}, present)
    modules = _modules(location)
    needed |= _module_files([str(x.get("path")) for x in modules], present)
    code = {_file_of(x.get("type")) for x in modules} | {x for x in needed if x.endswith(".py")}
    for file in (x for x in needed if x.endswith("config.json")):
        settings = config if file == "config.json" else settings_of(location, file)
        code |= {posixpath.join(posixpath.dirname(file), _file_of(x)) for x in _classes(settings)}
    return sorted(needed | _with_imports(location, code, present))


def but_other_models(location: Location) -> list[str]:
    """All files but those of models in subfolders, as far as names alone tell."""
    configs = (x for x in location.files if x.count("/") == 1 and x.endswith("/config.json"))
    folders = tuple(x.removesuffix("config.json") for x in configs)
    return [x for x in location.files if MODULES in location.files or not x.startswith(folders)]


def left_out(location: Location, taken: Collection[str]) -> str:
    """For a message; empty if nothing was. A folder from which nothing was taken is one name."""
    # Another model, such as a draft, is named first, however many checkpoints a Trainer has left.
    models = {x for x in location.files if not x.startswith("checkpoint-")}
    used = {x.partition("/")[0] for x in taken}
    others = (x for x in location.files if x not in taken and x != ".gitattributes")
    names = sorted(
        {x if x.partition("/")[0] in used else "".join(x.partition("/")[:2]) for x in others},
        key=lambda name: (f"{name}config.json" not in models, "/" not in name, name),
    )
    more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    return ", ".join(x if x.isprintable() else repr(x) for x in names[:_MOST_NAMED]) + more


def _text(location: Location, file: str) -> str:
    """A damaged file names no others. It is still needed, and `verify` reports it."""
    path = location.path(file)
    try:
        return read_text(path)
    except QconvertError:
        return ""


def _usable(names: Iterable[str], present: set[str]) -> set[str]:
    return {x for x in names if x in present and not _NEVER_BY_CODE.fullmatch(x)}


def _strings(value: object) -> list[str]:
    return [x for x in (value if isinstance(value, list) else [value]) if isinstance(x, str)]


def _tokenizer_files(settings: Mapping[str, Any]) -> list[str]:
    named = (x for key, x in settings.items() if key.endswith(("_file", "_files")))
    return [posixpath.basename(name) for x in named for name in _strings(x)]


def _settings_in(folders: Collection[str], present: set[str]) -> set[str]:
    """A folder with a config.json is another model, such as a draft."""
    split = (x.partition("/") for x in present)
    return {
        f"{folder}/{name}"
        for folder, _, name in split
        if folder in folders and is_read_by_name(name) and f"{folder}/config.json" not in present
    }


def _modules(location: Location) -> list[dict[str, Any]]:
    """The steps of a sentence-transformers model, such as pooling and a projection."""
    routes = loosely(settings_of(location, "router_config.json"), "types", dict)
    return listed_modules(location) + [
        {"path": path, "type": kind} for path, kind in routes.items()
    ]


def _module_files(folders: Iterable[str], present: set[str]) -> set[str]:
    starts = tuple(f"{posixpath.normpath(x)}/" for x in folders)
    names = {x: posixpath.basename(x) for x in present if x.startswith(starts)}
    files = {x for x in names if is_read_by_name(names[x]) or _OF_A_MODULE.fullmatch(names[x])}
    safe = (posixpath.dirname(x) for x in files if names[x] == "model.safetensors")
    return files - {f"{folder}/pytorch_model.bin" for folder in safe}


def _classes(settings: Mapping[str, Any]) -> Iterator[str]:
    """Those of custom code, also in a config's sections."""
    for key, value in settings.items():
        if key == "auto_map":
            for entry in value.values() if isinstance(value, dict) else [value]:
                yield from _strings(entry)
        elif key == "impl":  # of an entry in `custom_pipelines`
            yield from _strings(value)
        elif isinstance(value, dict):
            yield from _classes(value)


def _file_of(reference: object) -> str:
    """Of `module.Class`, or `org/name--module.Class`."""
    return str(reference).rpartition("--")[2].rpartition(".")[0].replace(".", "/") + ".py"


def _with_imports(location: Location, code: set[str], present: set[str]) -> set[str]:
    """With the files that the code names, such as a tokenizer's vocabulary."""
    read: set[str] = set()
    quoted: set[str] = set()
    while unread := code & present - read:
        read |= unread
        for file in unread:
            text, folder = _text(location, file), posixpath.dirname(file)
            code = code | set(_imported(text, folder))
            quoted |= {posixpath.join(at, x) for x in _QUOTED.findall(text) for at in ("", folder)}
    return read | _usable(quoted, present) | _settings_in(quoted, present)


def _imported(text: str, folder: str) -> Iterator[str]:
    """Each file that an import could mean."""
    plain = [("", module, "") for module in _IMPORT.findall(text)]
    for dots, module, names in (*_FROM_IMPORT.findall(text), *plain):
        start = posixpath.join(folder, *[".."] * (len(dots) - 1)) if dots else ""
        steps = module.split(".") if module else []
        packages = [steps[:end] for end in range(bool(steps), len(steps) + 1)]
        members = [[*steps, name] for name in re.findall(r"(?:^|,)[\s(]*(\w+)", names)]
        for path in (posixpath.join(start, *x) for x in (*packages, *members)):
            yield posixpath.normpath(f"{path}.py")
            yield posixpath.normpath(posixpath.join(path, "__init__.py"))
