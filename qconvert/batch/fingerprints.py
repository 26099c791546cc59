"""Digests of all that a job's steps depend on, so that only what has changed is done again."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from qconvert import version
from qconvert.adapters.read import adapter_files, locate_adapter
from qconvert.batch.jobs import Job
from qconvert.batch.recipe import MACHINE_KEYS
from qconvert.calibration.data.columns import Columns
from qconvert.calibration.data.questions import read_questions
from qconvert.calibration.data.rows import rows_digest
from qconvert.calibration.data.sources import read_for_any_model
from qconvert.checkpoint.borrowed_files import locate_tokenizer
from qconvert.checkpoint.card import CARD_FILE
from qconvert.checkpoint.digests import checksum, digest, files_content
from qconvert.checkpoint.fingerprint import source_of
from qconvert.checkpoint.loader_files import needed_files, settings_of
from qconvert.checkpoint.location import Location, is_hub_id, list_files, locate, with_linked_files
from qconvert.checkpoint.read import (
    INDEX_FILE,
    is_loaders_file,
    is_weight_file,
    open_checkpoint,
    read_index,
)
from qconvert.checkpoint.record import RECORD_FILE, record_in
from qconvert.commands.device import resolve_fleet
from qconvert.errors import QconvertError
from qconvert.formats.schemes import parse_scheme
from qconvert.options import EVALUATION_SAMPLES
from qconvert.planning.llmcompressor_recipe.file import is_recipe_path
from qconvert.planning.method import parse_method
from qconvert.planning.size_budget import parse_size
from qconvert.reports.files import PAGE_SUFFIXES
from qconvert.servers.versions import installed_server, parse_server
from qconvert.targets.fleet import fleet_name
from qconvert.targets.gpus import card_memory, parse_memory

_OWN_SHARD = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_AT_COMMIT = re.compile(r".*@[0-9a-f]{40}")  # a branch or a tag may move


class Pinned(NamedTuple):
    """A Hub id at one commit, or a folder; and a digest of its content."""

    name: str
    content: str


class Sources:
    """Each model is looked up once in a run, so that all its jobs get the same revision."""

    def __init__(self) -> None:
        self._models: dict[str, Pinned] = {}
        self._tokenizers: dict[str, Pinned] = {}
        self._adapters: dict[str, Pinned] = {}

    def model(self, name: str) -> Pinned:
        if name not in self._models:
            self._models[name] = _pin(name, locate(name), _model_files)
        return self._models[name]

    def tokenizer(self, name: str) -> Pinned:
        """It need not be a whole model."""
        if name not in self._tokenizers:
            self._tokenizers[name] = _pin(name, locate_tokenizer(name), _tokenizer_files)
        return self._tokenizers[name]

    def adapter(self, name: str) -> Pinned:
        if name not in self._adapters:
            self._adapters[name] = _pin(name, locate_adapter(name), lambda x: {*adapter_files(x)})
        return self._adapters[name]

    def described(self, name: str) -> dict[str, str] | None:
        """As a report's `source`. One that was not found in this run is not asked for again."""
        if name not in self._models:
            return None
        return source_of(open_checkpoint(self._models[name].name, as_served=True)).for_report()


def _pin(name: str, place: Location, files_in: Callable[[Location], set[str]]) -> Pinned:
    if place.revision:
        return Pinned(f"{place.name}@{place.revision}", place.revision)
    present = [file for file in files_in(place) if (place.root / file).is_file()]
    return Pinned(name, files_content(place.root, present))


def _model_files(place: Location) -> set[str]:
    """All that go to the output, and other weights that a loader may prefer."""
    opened = open_checkpoint(place, as_served=True)
    return {*opened.shard_of.values(), *opened.side_files(), *filter(_holds_weights, place.files)}


def _tokenizer_files(place: Location) -> set[str]:
    return {*needed_files(place, {}), *filter(is_loaders_file, place.files)}


def job_key(job: Job) -> str:
    """What the recipe asks for, whatever the files hold and whichever machine does it."""
    asked = {key: x for key, x in (job.quantize or {}).items() if key not in MACHINE_KEYS}
    return digest(job.source, asked)


def build_key(job: Job, sources: Sources) -> str:
    """The same for any spelling of an option, and for a default that is written out."""
    options = job.options()
    memory, size, method = options.gpu_memory, options.max_size, options.method
    given = {x.name: getattr(options, x.name) for x in options.declared().values() if x.in_shards}
    fleet = resolve_fleet(options.target, options.device)
    cards = [x.name for x in fleet] if len(fleet) > 1 else card_memory(fleet[0].name)
    given |= {
        "model": sources.model(job.source).content,
        "scheme": getattr(parse_scheme(options.scheme), "name", "auto"),
        "target": fleet_name(fleet),
        "gpu_memory": parse_memory(memory) if memory else cards,
        "server": str(parse_server(options.server)),
        "max_size": size and parse_size(size),
        "method": checksum(Path(method)) if is_recipe_path(method) else parse_method(method),
        "tokenizer": options.tokenizer and sources.tokenizer(str(options.tokenizer)).content,
        "calibration": _data_key(options.calibration, options.rows_to_read, options.columns),
        "samples": options.num_samples,
        "seq_len": options.max_seq_len,
    }
    if given.pop("adapter"):  # jobs without one keep the keys that they had
        given["adapter"] = sources.adapter(str(options.adapter)).content
    for key in ("target_kl", "distill"):
        if not given[key]:
            del given[key]
    # Consent changes the plan only for a model with code of its own.
    place = locate(sources.model(job.source).name) if options.trust_remote_code else None
    if place and "auto_map" in settings_of(place, "config.json"):
        given["trust_remote_code"] = True
    return digest(version.__version__, given)


def verify_key(job: Job, folder: Path, reference: str | None, sources: Sources) -> str:
    """Empty if the verification is of something that changes unseen.

    That is a server, or the data and the code of the harness's tasks.
    """
    if job.asks_a_server or "tasks" in job.verify:
        return ""
    given = dict(job.verify)
    samples = given.get("samples", EVALUATION_SAMPLES)
    given["data"] = (
        _questions_key(
            given["data"],
            max(samples, given["limit"]) if "limit" in given else None,
            given.get("columns"),
        )
        if "score" in given
        else _data_key(given.get("data"), samples, given.get("columns"))
    )
    given["reference"] = reference and sources.model(reference).content
    if "adapter" in given:
        given["adapter"] = sources.adapter(given["adapter"]).content
    given["names"] = str(folder), job.source  # the report holds them
    if job.quantize is not None:
        return digest(version.versions(), _all_of(folder), given)
    place = locate(sources.model(job.source).name)
    return digest(
        version.versions(), place.revision or _all_of(place.root), given, installed_server()
    )


def _all_of(folder: Path) -> str:
    """Every file, since one that is only added can fail a checkpoint. Not our own verdict."""
    record = record_in(folder)
    claims = record and asdict(replace(record, verdict=None, report=None))
    ours = (RECORD_FILE, CARD_FILE) if record else ()
    names = [x for x in with_linked_files(folder) if x not in ours]
    names = [x for x in names if not x.lower().endswith(PAGE_SUFFIXES)]
    # Of an optimizer's state or another export, which may take terabytes, only the name counts.
    shards = set(read_index(locate(folder)).values()) if INDEX_FILE in names else set()
    read = (x for x in names if x in shards or _holds_weights(x) or not is_weight_file(x))
    readable = [x for x in read if os.access(folder / x, os.R_OK)]
    return digest(claims, names, files_content(folder, readable))


def _holds_weights(file: str) -> bool:
    return "/" not in file and (file.endswith(".safetensors") or file == INDEX_FILE)


def loaded_files(folder: Path) -> set[str]:
    """Those that a loader may look at. The user's notes and results are not among them."""

    def is_loaded(file: str) -> bool:
        is_on_top = "/" not in file and (file.endswith(".json") or is_weight_file(file))
        return is_on_top or is_loaders_file(file) or Path(file).name.startswith("consolidated")

    return set(filter(is_loaded, with_linked_files(folder)))


def shards_key(folder: Path) -> str:
    """Empty if there is no checkpoint."""
    if not all((folder / file).is_file() for file in ("config.json", RECORD_FILE)):
        return ""
    shards = set(filter(_OWN_SHARD.fullmatch, list_files(folder)))
    with suppress(QconvertError):  # the user's own may have such a name too
        if (record := record_in(folder)) and record.checksums:
            shards &= record.checksums.keys()
    return files_content(folder, shards)


def _questions_key(data: str, limit: int | None, columns: Columns) -> object:
    if is_hub_id(data) and _AT_COMMIT.fullmatch(data):
        return data
    questions = read_questions(data, limit, columns)
    places = [x.prompt.origin.place for x in questions]  # the report holds them
    return rows_digest(x.answered for x in questions), [repr(x.answer) for x in questions], places


def _data_key(data: str | Path | None, samples: int, columns: Columns) -> object:
    """The rows that are read, in place of their file's name."""
    if data is None or (is_hub_id(str(data)) and _AT_COMMIT.fullmatch(str(data))):
        return data
    return rows_digest(read_for_any_model(data, samples, columns))
