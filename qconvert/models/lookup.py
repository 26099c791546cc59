"""A config's blueprint. To derive one takes torch and transformers, so each is cached."""

import json
from collections.abc import Mapping
from functools import cache, lru_cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from qconvert import cache as disk_cache
from qconvert.checkpoint.digests import checksum, digest
from qconvert.checkpoint.quantization import config as quantization_config
from qconvert.checkpoint.read import Checkpoint
from qconvert.models.blueprint import Blueprint, Modules, UnsupportedLayout, blueprint_from
from qconvert.models.config_limits import check_limits
from qconvert.models.guess import guess_blueprint
from qconvert.models.names import Naming

# They differ between a model and its checkpoints, and change nothing that a blueprint holds.
_NO_EFFECT = ("dtype", "torch_dtype", "transformers_version", "_name_or_path")


class Unbuilt(NamedTuple):
    """Why a config has no blueprint. It `is_invalid` if transformers knows the family."""

    why: str
    is_invalid: bool = False
    lacks_library: bool = False


class InvalidModel(UnsupportedLayout):
    """transformers knows the family, and refuses this config of it."""


def naming_of(checkpoint: Checkpoint) -> Naming:
    """With the derived blueprint, or else a guessed one. Raises UnsupportedLayout."""
    found = find_blueprint(checkpoint)
    if isinstance(found, Blueprint):
        return Naming(found)
    if found.is_invalid:
        raise InvalidModel(found.why)
    return Naming(guess_blueprint(checkpoint, found.why))


def any_naming(checkpoint: Checkpoint) -> Naming:
    """For the checks that also serve a checkpoint that cannot be laid out."""
    found = find_blueprint(checkpoint)
    if isinstance(found, Blueprint):
        return Naming(found)
    try:
        return Naming(guess_blueprint(checkpoint, found.why))
    except UnsupportedLayout:
        return Naming(Blueprint("", {}, [], [], Modules("", None), why_guessed=found.why))


def find_blueprint(checkpoint: Checkpoint) -> Blueprint | Unbuilt:
    return blueprint_of(checkpoint.config)


def blueprint_of(config: Mapping[str, Any]) -> Blueprint | Unbuilt:
    return _find(json.dumps(_essential(quantization_config.without(config)), sort_keys=True))


def _essential(section: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _essential(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in section.items()
        if key not in _NO_EFFECT
    }


@lru_cache(64)
def _find(text: str) -> Blueprint | Unbuilt:
    config = json.loads(text)
    for fault in check_limits(config):
        return Unbuilt(fault.message)
    key = digest("blueprint", text, _deriver())
    if (stored := disk_cache.read(key)) is None:
        from qconvert.models.derive.run import derive

        made = derive(config)
        if isinstance(made, Unbuilt) and made.lacks_library:  # the user may yet install it
            return made
        stored = (json.dumps(made) if isinstance(made, Unbuilt) else made.to_json()).encode()
        disk_cache.write(key, stored)
    is_unbuilt = stored.startswith(b"[")
    return Unbuilt(*json.loads(stored)) if is_unbuilt else blueprint_from(stored.decode())


@cache
def _deriver() -> list[str]:
    """All but the config that a blueprint depends on, so that no stale one is ever read."""
    here = Path(__file__).parent
    code = [here / "blueprint.py", here / "roles.py", *sorted(here.glob("derive/*.py"))]
    return [metadata.version("transformers"), *map(checksum, code)]
