"""The spellings that a release's transformers misreads, and the files that it prefers to ours."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

from qconvert import rules
from qconvert.checkpoint.quantization.compressed_tensors import without_arguments
from qconvert.checkpoint.read import SINGLE_FILE, Checkpoint
from qconvert.checkpoint.rope import overlooked_rope, with_old_rope
from qconvert.checkpoint.tokenizer_config import CORE_FILE, SETTINGS_FILE, old_spellings
from qconvert.findings import Finding
from qconvert.servers.base import Release
from qconvert.servers.generated import part
from qconvert.servers.releases.doubts import doubt_in, with_doubt
from qconvert.servers.releases.libraries import has_transformers_4, may_have_transformers_4
from qconvert.servers.releases.quantization import REPAIR, refused_keys

MISTRALS_FILES = ("params.json", "consolidated*.safetensors", "*/consolidated*.safetensors")
# By what the part side_files says that such a file takes the place of.
_EFFECTS = {
    "config": "{server} takes {file} for Mistral's, and never reads config.json",
    "weights": "because of {file}, {server} loads Mistral's format and not what was checked",
}


class NewSpelling(NamedTuple):
    """Something that transformers 5 saves, and its `effect` in transformers 4."""

    code: str
    where: str
    effect: str
    fix: str
    doubt: str = ""


@dataclass(frozen=True)
class Misreadable:
    """What some release would misread in one checkpoint. `files` have their keys in the part."""

    spellings: tuple[NewSpelling, ...]
    files: Mapping[str, str]


def side_file_key(pattern: str, is_single: bool) -> str:
    """Some releases of SGLang know the usual weights only as shards."""
    return f"{pattern} beside {'one file' if is_single else 'shards'}"


def find_misreadable(
    checkpoint: Checkpoint, read_json: Callable[[str], Mapping[str, Any]]
) -> Misreadable:
    spellings = []
    for where, lacking, is_sure in overlooked_rope(checkpoint.config):
        effect = f"does not read {where}, so the model runs with other positions, or not at all"
        fix = f"write {json.dumps(lacking):.200} in its place"
        doubt = "" if is_sure else "qconvert does not know this family"
        spellings.append(NewSpelling("config-too-new", where, effect, fix, doubt))
    found = old_spellings(read_json(SETTINGS_FILE), lambda: read_json(CORE_FILE))
    for key, (effect, values) in found.items():
        where, fix = f"{SETTINGS_FILE}: {key}", f"set {json.dumps(values):.200} there"
        spellings.append(NewSpelling("tokenizer-too-new", where, effect, fix))
    checked = set(checkpoint.shard_of.values())
    others = (file for file in checkpoint.location.files if file not in checked)
    matches = ((x, y) for x in others for y in MISTRALS_FILES if fnmatchcase(x, y))
    files = {file: side_file_key(pattern, SINGLE_FILE in checked) for file, pattern in matches}
    return Misreadable(tuple(spellings), files)


def check_misreadable(release: Release, found: Misreadable) -> Iterator[Finding]:
    for code, where, effect, fix, doubt in found.spellings:
        if has_transformers_4(release):
            message = f"{release.title} comes with transformers 4, which {effect}"
            finding = rules.finding(code, where, message, f"{fix}: {REPAIR}")
            doubt = doubt or doubt_in("model_types", release, has_transformers_4)
            yield with_doubt(finding, doubt)
        elif may_have_transformers_4(release):
            message = f"{release.title} may be installed with transformers 4, which {effect}"
            fix = f"use transformers 5, or {fix}: {REPAIR}"
            yield rules.finding(code, where, message, fix, severity="warning")
    table = part(release.name, "side_files")
    for file, key in found.files.items():
        if replaced := table.get(release, key):
            message = _EFFECTS[replaced].format(server=release.title, file=file)
            doubt = doubt_in("side_files", release, partial(table.get, key=key))
            yield with_doubt(rules.finding("file-stray", file, message), doubt)


def spelled_for(config: Mapping[str, Any], release: Release) -> dict[str, Any]:
    """A checkpoint's config with the same meaning, in words that the release's libraries read."""
    if refused := refused_keys(release):
        config = without_arguments(config, refused)
    return with_old_rope(config, any_family=may_have_transformers_4(release))
