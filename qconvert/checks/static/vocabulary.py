"""Every token that the tokenizer can give has a row in the embedding."""

import re
from collections.abc import Iterator, Mapping

from qconvert import rules
from qconvert.checkpoint.json_files import loosely
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.static.side_files import TOKENIZER, TOKENIZER_CONFIG, SideFiles
from qconvert.findings import Finding
from qconvert.formats.schemes import TensorSpec
from qconvert.models.lookup import any_naming
from qconvert.models.sections import text_section

# It stands for an image or a sound, and is never looked up: a model that takes those puts their
# features in its place. Gemma 3 1B takes none, and has such a token from its larger siblings.
_PLACEHOLDER = re.compile(r"[<\[].*(image|img|video|audio).*[>\]]", re.IGNORECASE)
_NAMED = ("bos_token", "eos_token", "unk_token", "pad_token")


def check_vocabulary(files: SideFiles) -> Iterator[Finding]:
    return check_ids(token_ids(files), files.checkpoint)


def token_ids(files: SideFiles) -> dict[str, int]:
    """Only the added ones, where the vocabulary is in a sentencepiece or tiktoken file."""
    listed = files.json("added_tokens.json")
    ids = {text: at for text, at in listed.items() if type(at) is int}
    ids |= {text: token["id"] for text, token in files.added_tokens.items()} | files.vocabulary
    if files.vocabulary:  # transformers appends the special tokens that it does not find
        absent = dict.fromkeys(text for text in _named_tokens(files) if text not in ids)
        ids |= {text: at for at, text in enumerate(absent, max(ids.values()) + 1)}
    return ids


def check_ids(ids: Mapping[str, int], checkpoint: Checkpoint) -> Iterator[Finding]:
    if (rows := embedding_rows(checkpoint)) is None:
        return
    past = sorted((at, text) for text, at in ids.items() if at >= rows)
    if past := [(at, text) for at, text in past if not _PLACEHOLDER.fullmatch(text[:100])]:
        at, text = past[0]
        message = (
            f"the tokenizer has {len(past)} tokens past the embedding's {rows} rows, first "
            f"{text!r:.40} as token {at}: a prompt that holds one fails"
        )
        fix = "use the model's own tokenizer, or resize its embeddings and quantize it again"
        yield rules.finding("tokenizer-differs", TOKENIZER, message, fix)


def _named_tokens(files: SideFiles) -> Iterator[str]:
    yield from filter(None, map(files.special_token, _NAMED))
    for key in ("additional_special_tokens", "extra_special_tokens"):
        listed = loosely(files.json(TOKENIZER_CONFIG), key, list)
        yield from (text for text in listed if isinstance(text, str))


def find_embeddings(checkpoint: Checkpoint) -> tuple[str, TensorSpec] | None:
    naming = any_naming(checkpoint)
    built = f"{naming.blueprint.modules.embeddings}.weight"
    end = ".".join(built.split(".")[-2:])  # under a wrong prefix it is still the table
    tables = (x for x, spec in checkpoint.specs.items() if "experts." not in x and spec.shape[1:])
    names = (x for x in tables if x.endswith(end) or naming.neutral(x) == built)
    name = min(names, key=len, default=None)  # an MTP layer may hold a copy
    spec = checkpoint.specs[name] if name else None
    return (name, spec) if name and spec and len(spec.shape) == 2 and spec.size else None


def embedding_rows(checkpoint: Checkpoint) -> int | None:
    if found := find_embeddings(checkpoint):
        return found[1].shape[0]
    blueprint = any_naming(checkpoint).blueprint
    if shape := blueprint.tensors.get(f"{blueprint.modules.embeddings}.weight"):
        return shape[0]
    stated = text_section(checkpoint.config).get("vocab_size")
    return stated if type(stated) is int and stated > 0 else None
