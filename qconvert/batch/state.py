"""What each job of an earlier run was made from, so that it is not done again."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from inspect import signature
from pathlib import Path
from typing import Any

from qconvert import version
from qconvert.batch.jobs import Job
from qconvert.calibration.rows import rows_digest
from qconvert.calibration.sources import read_rows
from qconvert.checkpoint.card import CARD_FILE
from qconvert.checkpoint.digests import checksum, digest, files_content
from qconvert.checkpoint.json_files import loosely, read_table, write_json
from qconvert.checkpoint.location import is_hub_id, list_files, locate
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checkpoint.record import RECORD_FILE
from qconvert.errors import QconvertError
from qconvert.formats.schemes import parse_scheme
from qconvert.planning.budget import parse_size
from qconvert.planning.method import parse_method
from qconvert.planning.peer_recipe import is_recipe_path
from qconvert.targets.gpus import card_memory, parse_memory
from qconvert.targets.servers import installed_server, parse_server
from qconvert.verbs import options
from qconvert.verbs.plan import plan
from qconvert.verbs.verify import DEFAULT_SAMPLES

STATE_FOLDER = ".state"
STATE_FORMAT = 1


@dataclass
class State:
    """`built`, `verified` and `pushed` are digests of all that each depended on.

    `shards` is that of the output's weights. `making` and `report` are what the two steps gave,
    before any gate. `recipe` is the file whose job made the output.
    """

    recipe: str = ""
    built: str = ""
    shards: str = ""
    making: dict[str, Any] = field(default_factory=dict)
    verified: str = ""
    report: dict[str, Any] = field(default_factory=dict)
    pushed: str = ""
    url: str = ""


def state_file(root: Path, job: Job) -> Path:
    return root / STATE_FOLDER / f"{job.name}.json"


def read_state(root: Path, job: Job) -> State:
    """One that is damaged, or of a later release, only means that the job is done again."""
    try:
        stored = read_table(state_file(root, job))
    except QconvertError:
        return State()
    if stored.get("format") != STATE_FORMAT:
        return State()
    return State(**{key: loosely(stored, key, type(x)) for key, x in vars(State()).items()})


def write_state(root: Path, job: Job, state: State) -> None:
    write_json(state_file(root, job), {"format": STATE_FORMAT, **asdict(state)})


class Sources:
    """Each model is looked up once in a run, so that all its jobs get the same revision."""

    def __init__(self) -> None:
        self._found: dict[str, tuple[str, str]] = {}

    def pinned(self, model: str) -> str:
        return self._look_up(model)[0]

    def content(self, model: str) -> str:
        return self._look_up(model)[1]

    def _look_up(self, model: str) -> tuple[str, str]:
        if model not in self._found:
            place = locate(model)
            if place.revision:
                self._found[model] = f"{place.name}@{place.revision}", place.revision
            else:
                opened = open_checkpoint(place, as_served=True)
                files = {*opened.shard_of.values(), *opened.side_files()}  # all go to the output
                present = [file for file in files if (place.root / file).is_file()]
                self._found[model] = model, files_content(place.root, present)
        return self._found[model]


def build_key(job: Job, sources: Sources) -> str:
    """The same for any spelling of an option, and for a default that is written out."""
    given = {key: x.default for key, x in signature(plan).parameters.items()} | (job.quantize or {})
    for key in ("model", "device", "trust_remote_code"):
        given.pop(key, None)
    memory, size, method = given["gpu_memory"], given["max_size"], given["method"]
    given |= {
        "scheme": getattr(parse_scheme(given["scheme"]), "name", "auto"),
        "target": options.resolve_target(given["target"], job.verify.get("device", "auto")).name,
        "gpu_memory": parse_memory(memory) if memory else card_memory(given["target"]),
        "server": str(parse_server(given["server"])),
        "kv_cache": options.choice("kv_cache", given["kv_cache"]),
        "max_size": size and parse_size(size),
        "method": checksum(Path(method)) if is_recipe_path(method) else parse_method(method),
        "samples": given.get("samples", options.CALIBRATION_SAMPLES),
        "seq_len": given.get("seq_len", options.DEFAULT_SEQ_LEN),
    }
    given |= _data(given, "calibration", options.CALIBRATION_SAMPLES)
    return digest(version.__version__, sources.content(job.source), given)


def verify_key(job: Job, folder: Path, reference: str | None, sources: Sources) -> str:
    """Empty if the verification is of something that changes unseen: a server."""
    if "endpoint" in job.verify:
        return ""
    given = job.verify | _data(job.verify, "data", DEFAULT_SAMPLES)
    given["reference"] = reference and sources.content(reference)
    given["names"] = str(folder), job.source  # the report holds them
    if job.quantize is None:
        return digest(version.__version__, sources.content(job.source), given, installed_server())
    judged = [x for x in list_files(folder) if x not in (RECORD_FILE, CARD_FILE)]
    return digest(version.__version__, files_content(folder, judged), given)


def shards_key(folder: Path) -> str:
    """Empty if there is no checkpoint."""
    if not all((folder / file).is_file() for file in ("config.json", RECORD_FILE)):
        return ""
    return files_content(folder, [x.name for x in folder.glob("*.safetensors")])


def _data(given: Mapping[str, Any], key: str, default_samples: int) -> dict[str, str]:
    """The rows that are read, in place of their file's name."""
    if key not in given or (is_hub_id(given[key]) and "@" in given[key]):
        return {}
    return {key: rows_digest(read_rows(given[key], given.get("samples", default_samples)))}
