"""The tokenizer against the reference's. No run shows this: both models get the same tokens.

transformers 5 rebuilds the normalizer and the pre-tokenizer when it saves, so in the files those
are passed over. `check_tokenizer` compares what comes out of the loaded ones.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from qconvert import rules
from qconvert.calibration.data.rows import Row
from qconvert.calibration.tokens import Tokenizer
from qconvert.checkpoint.json_files import loosely
from qconvert.checkpoint.tokenizer_config import FLAGS, adds_token, obeyed_flags
from qconvert.checks.reference.chat_template import find_fault
from qconvert.checks.static.side_files import TEMPLATE, TOKENIZER, TOKENIZER_CONFIG, SideFiles
from qconvert.findings import Finding, Severity
from qconvert.servers.base import Release
from qconvert.servers.releases.libraries import has_transformers_4

_VOCABULARIES = (TOKENIZER, "tokenizer.model", "vocab.json", "tekken.json", "tiktoken.model")

_CHARACTERS_COMPARED = 4000


class _Framing(NamedTuple):
    """Whether a text gets a special token: by tokenizer.json, the flag, and transformers 4."""

    in_file: bool
    flag: Any
    on_4: bool


def differs(where: str, message: str, severity: Severity = "error") -> Finding:
    return rules.finding("tokenizer-differs", where, message, severity=severity)


def _lost_template() -> Finding:
    message = "the reference has a chat template and the checkpoint none, so chat requests fail"
    return rules.finding("file-missing", TEMPLATE, message)


def check_tokenizer_files(ours: SideFiles, theirs: SideFiles, server: Release) -> Iterator[Finding]:
    if lost := _lost_file(ours, theirs):
        message = f"the checkpoint has no {lost}, so a server cannot set up the tokenizer"
        yield rules.finding("file-missing", lost, message)
    if lost or ours.unreadable or theirs.unreadable:
        return
    yield from _check_template(ours, theirs)
    yield from _check_vocabulary(ours, theirs)
    yield from _check_special_tokens(ours, theirs)
    yield from _check_framing(ours, theirs, server)


def _lost_file(ours: SideFiles, theirs: SideFiles) -> str | None:
    if not any(map(ours.has, _VOCABULARIES)):
        return next(filter(theirs.has, _VOCABULARIES), None)
    needs_merges = not any(map(ours.has, _VOCABULARIES[:2]))
    needed = (TOKENIZER_CONFIG, *["merges.txt"] * needs_merges)
    return next((file for file in needed if theirs.has(file) and not ours.has(file)), None)


def _check_template(ours: SideFiles, theirs: SideFiles) -> Iterator[Finding]:
    if theirs.templates and not ours.templates and not ours.has(TEMPLATE):
        yield _lost_template()
    for file, template in ours.templates.items() if theirs.templates else ():
        if template in theirs.templates.values() and ours.tool_template == theirs.tool_template:
            continue
        if fault := find_fault(ours, theirs, file):
            yield differs(file, f"the chat template in {file} {fault}, unlike the reference's")
        else:
            message = f"the chat template in {file} is worded otherwise than the reference's"
            yield differs(file, message, "warning")


def _check_vocabulary(ours: SideFiles, theirs: SideFiles) -> Iterator[Finding]:
    mine, original = ours.vocabulary, theirs.vocabulary
    if not (mine and original):
        return
    # Without a tokenizer.json, added tokens may be in a file that was not read.
    is_whole = ours.has(TOKENIZER)
    moved = [x for x, at in original.items() if mine.get(x, None if is_whole else at) != at]
    if moved:
        now = f"is token {mine[moved[0]]}" if moved[0] in mine else "is gone"
        message = (
            f"{len(moved)} tokens are not the reference's: {moved[0]!r:.40} {now}, and is token "
            f"{original[moved[0]]} there"
        )
        yield differs(TOKENIZER, message)
    elif is_whole and (lost := len(_merges(theirs) - _merges(ours))):
        yield differs(TOKENIZER, f"{lost} of the reference's merges are gone, so text splits finer")
    for text, token in theirs.added_tokens.items():
        if is_whole and token.get("special") and text in mine and text not in ours.added_tokens:
            message = f"{text!r:.40} is no longer an added token, so prompts spell it in pieces"
            is_named = text in str(ours.json(TOKENIZER_CONFIG) | {"chat_template": None})
            yield from [] if is_named else [differs(TOKENIZER, message)]  # transformers adds those


def _merges(files: SideFiles) -> set[str]:
    merges = loosely(loosely(files.json(TOKENIZER), "model", dict), "merges", list)
    return {" ".join(map(str, x)) if isinstance(x, list) else str(x) for x in merges}


def _check_special_tokens(ours: SideFiles, theirs: SideFiles) -> Iterator[Finding]:
    """Not the padding token: calibration scripts set it, and servers do not pad."""
    for key in ("bos_token", "eos_token"):
        now, before = ours.special_token(key), theirs.special_token(key)
        where = f"{TOKENIZER_CONFIG}: {key}"
        if before and now and now != before:
            yield differs(where, f"{key} is {now!r:.40}, and {before!r:.40} in the reference")
        elif before and not now:
            effect = "that is sound only if the tokenizer's class has it as its default"
            yield differs(where, f"{key} is not set, and {before!r:.40} there: {effect}", "warning")


def _check_framing(ours: SideFiles, theirs: SideFiles, server: Release) -> Iterator[Finding]:
    """Given a tokenizer.json, transformers 5 ignores add_bos_token; 4 lets it override the file."""
    if not theirs.has(TOKENIZER) or not ours.has(TOKENIZER):
        return
    for key, end in FLAGS.items():
        now, before = _framing(ours, key), _framing(theirs, key)
        place, where = "starts" if end == 0 else "ends", f"{TOKENIZER_CONFIG}: {key}"
        if now.in_file not in (before.in_file, before.flag):
            does = f"now {place}" if now.in_file else f"no longer {place}"
            message = f"the tokenizer {does} a text with a special token"
            yield differs(f"{TOKENIZER}: post_processor", message)
        elif has_transformers_4(server) and now.on_4 not in before:
            message = (
                f"{server.title} comes with transformers 4, which takes {key} as "
                f"{now.on_4}, unlike the reference's: that changes how every prompt {place}"
            )
            yield differs(where, message)
        elif now.flag not in (None, before.in_file, before.flag):
            message = (
                f"{key} is {now.flag!r:.20}, unlike the reference's: transformers 5 ignores it, "
                f"but with transformers 4 it can change how every prompt {place}"
            )
            yield differs(where, message, "warning")


def _framing(files: SideFiles, key: str) -> _Framing:
    settings = files.json(TOKENIZER_CONFIG)
    in_file = adds_token(files.json(TOKENIZER).get("post_processor"), FLAGS[key])
    return _Framing(in_file, settings.get(key), obeyed_flags(settings).get(key, in_file))


def check_tokenizer(ours: Tokenizer, theirs: Tokenizer, rows: Sequence[Row]) -> Iterator[Finding]:
    if theirs.chat_template and not ours.chat_template:
        yield _lost_template()
    for key in ("eos_token", "bos_token"):
        now, before = getattr(ours, key), getattr(theirs, key)
        is_used = key == "eos_token" or key in str(theirs.chat_template)
        if is_used and before is not None and now != before:
            message = f"{key} is {now!r}, and {before!r} in the reference"
            yield differs(f"{TOKENIZER_CONFIG}: {key}", message)
    for number, row in enumerate(rows, start=1):
        text = "\n".join([row.text, *(turn["content"] for turn in row.messages)])
        text = text[:_CHARACTERS_COMPARED].strip()
        # A finding may be published with the checkpoint.
        shown = repr(text[:40]) if row.is_bundled else f"row {number} of the data"
        if ours.encode(text, verbose=False) != (ids := theirs.encode(text, verbose=False)):
            message = f"the tokenizer gives other tokens than the reference's for {shown}"
            yield differs(TOKENIZER, message)
            return
        if ours.decode(ids).strip() != theirs.decode(ids).strip():
            message = f"the tokenizer decodes {shown} otherwise than the reference's"
            is_spacing = ours.clean_up_tokenization_spaces != theirs.clean_up_tokenization_spaces
            yield differs(TOKENIZER, message, "warning" if is_spacing else "error")
            return
