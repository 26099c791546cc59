"""A config's blueprint. To derive one takes torch and transformers, so each is cached."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from qconvert import cache as disk_cache
from qconvert.checkpoint.digests import checksum, digest, files_content
from qconvert.checkpoint.json_files import loosely
from qconvert.checkpoint.quantization import config as quantization_config
from qconvert.checkpoint.read import Checkpoint
from qconvert.errors import TRUST_IT
from qconvert.models.blueprint import Blueprint, Modules, UnsupportedLayout, blueprint_from
from qconvert.models.config_limits import check_limits
from qconvert.models.drafts import draft_blueprint, draft_method
from qconvert.models.guess import guess_blueprint
from qconvert.models.names import Naming, split_block_name
from qconvert.version import versions

# They differ between a model and its checkpoints, and change nothing that a blueprint holds.
_NO_EFFECT = ("dtype", "torch_dtype", "transformers_version", "_name_or_path")
_NAMES_TRIED = 256


class Unbuilt(NamedTuple):
    """Why a config has no blueprint. It `is_invalid` if transformers knows the family."""

    why: str
    remedy: str = "test the checkpoint on a server before you rely on it"
    is_invalid: bool = False
    lacks_library: bool = False
    was_built: bool = False  # but it could not be run
    is_refused: bool = False  # it is built, and of a kind that qconvert does not take


class InvalidModel(UnsupportedLayout):
    """transformers knows the family, and refuses this config of it."""


class _Code(NamedTuple):
    """A model's own. It has no `digest` if part of it lies in another repository."""

    folder: Path
    digest: str | None


def naming_of(checkpoint: Checkpoint) -> Naming:
    """With the derived blueprint, or else a guessed one. Raises UnsupportedLayout."""
    found = find_blueprint(checkpoint)
    if isinstance(found, Unbuilt) and found.is_invalid:
        raise InvalidModel(found.why)
    if isinstance(found, Unbuilt) and found.is_refused:
        raise UnsupportedLayout(found.why)
    return Naming(
        found if isinstance(found, Blueprint) else _guessed(checkpoint, found), checkpoint.specs
    )


def any_naming(checkpoint: Checkpoint) -> Naming:
    """For the checks that also serve a checkpoint that cannot be laid out."""
    found = find_blueprint(checkpoint)
    if isinstance(found, Blueprint):
        return Naming(found, checkpoint.specs)
    try:
        return Naming(_guessed(checkpoint, found), ())
    except UnsupportedLayout:
        return Naming(Blueprint("", {}, [], [], Modules("", None), why_guessed=found.why), ())


def takes_audio(checkpoint: Checkpoint) -> bool:
    return any_naming(checkpoint).blueprint.takes_audio


def _guessed(checkpoint: Checkpoint, found: Unbuilt) -> Blueprint:
    if any(check_limits(checkpoint.config, allows_none=True)):
        raise UnsupportedLayout(found.why)
    if method := draft_method(checkpoint.stored):
        return draft_blueprint(checkpoint, method)
    guessed = guess_blueprint(checkpoint, found.why, found.remedy)
    if found.was_built:  # its class may well leave out of one layer what the others have
        stored = {name.removesuffix("_packed") for name in checkpoint.specs}
        return replace(guessed, tensors={k: x for k, x in guessed.tensors.items() if k in stored})
    return guessed


def find_blueprint(checkpoint: Checkpoint) -> Blueprint | Unbuilt:
    """A class of transformers' goes before the model's own code, which no server runs then."""
    if draft_method(checkpoint.stored):
        return Unbuilt("it is a draft model")
    config = checkpoint.config
    found, classes = blueprint_of(config), loosely(config, "auto_map", dict)
    if not any(x.startswith(("AutoConfig", "AutoModel")) for x in classes):
        return found
    is_absurd = any(check_limits(config, allows_none=True))
    if is_absurd or (isinstance(found, Blueprint) and _fits(checkpoint, found)):
        return found
    if not checkpoint.is_trusted:
        is_enough = isinstance(found, Unbuilt) and found.lacks_library
        return found if is_enough else Unbuilt("it needs code of its own to be built", TRUST_IT)
    folder = checkpoint.fetch_side_files()
    own = files_content(folder, (x for x in checkpoint.side_files() if x.endswith(".py")))
    return _find(
        _as_text(config), _Code(folder, None if "--" in str(classes) else own), disk_cache.folder()
    )


def _fits(checkpoint: Checkpoint, blueprint: Blueprint) -> bool:
    """A class may share its name with one that came with the model, and have other tensors."""
    naming = Naming(blueprint, checkpoint.specs)
    paths = {x.path for x in map(split_block_name, blueprint.tensors) if x}
    weights = (x for x in checkpoint.stored.specs if x.endswith(".weight"))
    in_blocks = ((x, place.path) for x in weights if (place := split_block_name(x)))
    known = [path in paths or bool(naming.place(x)) for x, path in islice(in_blocks, _NAMES_TRIED)]
    return 2 * sum(known) >= len(known)


def blueprint_of(config: Mapping[str, Any]) -> Blueprint | Unbuilt:
    """By transformers' own classes."""
    return _find(_as_text(config), None, disk_cache.folder())


def _as_text(config: Mapping[str, Any]) -> str:
    return json.dumps(_essential(quantization_config.without(config)), sort_keys=True)


def _essential(section: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _essential(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in section.items()
        if key not in _NO_EFFECT
    }


@lru_cache(64)
def _find(text: str, code: _Code | None, _cache: Path) -> Blueprint | Unbuilt:
    """A process that changes to another `_cache` must fill that one too."""
    config = json.loads(text)
    for fault in check_limits(config, allows_none=True):
        return Unbuilt(fault.message)
    key = digest("blueprint", text, _deriver(), code and [code.digest])
    if (stored := disk_cache.read(key)) is None:
        from qconvert.models.derive.run import derive

        made = derive(config, code.folder if code else None)
        if isinstance(made, Unbuilt) and (made.lacks_library or code):  # the user may yet mend it
            return made
        if isinstance(made, Unbuilt) and (doubt := next(check_limits(config), None)):
            # In a family that transformers knows, a 0 or a -1 that it cannot run is no "none".
            is_known = made.is_invalid or made.was_built
            made = Unbuilt(doubt.message, is_invalid=True) if is_known else made
        stored = (json.dumps(made) if isinstance(made, Unbuilt) else made.to_json()).encode()
        if not code or code.digest:
            disk_cache.write(key, stored)
    is_unbuilt = stored.startswith(b"[")
    return Unbuilt(*json.loads(stored)) if is_unbuilt else blueprint_from(stored.decode())


@cache
def _deriver() -> list[str]:
    """All but the config that a blueprint depends on, so that no stale one is ever read."""
    here = Path(__file__).parent
    return [*versions().values(), *map(checksum, sorted(here.rglob("*.py")))]
