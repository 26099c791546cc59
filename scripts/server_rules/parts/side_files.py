"""The files of Mistral's format that a release prefers to config.json or to the usual shards.

The release's own code chooses, in a folder that has a checkpoint and one such file.
"""

import ast
import fnmatch
import glob
import os
import tempfile
from collections.abc import Callable
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from qconvert.servers.releases.misread_files import MISTRALS_FILES, side_file_key

from ..source import Source, parsed
from ..syntax import constants, function, functions, run

SERVERS = ("vllm", "sglang")

_Chooser = Callable[[Path], bool]
_MODULES = {"os": os, "fnmatch": fnmatch, "glob": glob}
_WEIGHTS = {
    True: ["model.safetensors"],
    False: ["model-00001-of-00002.safetensors", "model.safetensors.index.json"],
}
_IN_SGLANG = ("is_mistral_native_checkpoint", "is_mistral_native_format")


def read(source: Source) -> dict[str, Any]:
    choosers = _of_vllm(source) if source.name == "vllm" else _of_sglang(source)
    found = {}
    for pattern, is_single in product(MISTRALS_FILES, (True, False)):
        with tempfile.TemporaryDirectory() as scratch:
            for file in ("config.json", *_WEIGHTS[is_single], pattern.replace("*", "a")):
                Path(scratch, file).parent.mkdir(exist_ok=True)
                Path(scratch, file).touch()
            replaced = (x for x, is_mistral in choosers.items() if is_mistral(Path(scratch)))
            found[side_file_key(pattern, is_single)] = next(replaced, None)
    return found


def _of_vllm(source: Source) -> dict[str, _Chooser]:
    config = source.tree("transformers_utils/config.py")
    loader = source.tree("model_executor/model_loader/default_loader.py")
    helpers = (parsed(x) for x in source.files("transformers_utils/repo_utils.py"))
    defined = [x for tree in (config, *helpers) for x in tree.body]
    wanted = ("list_filtered_repo_files", "any_pattern_in_repo_files", "is_mistral_model_repo")
    names = run((x for x in defined if getattr(x, "name", "") in wanted), constants(config))
    names |= _MODULES | {
        "list_repo_files": lambda repo_id, **_: list(map(str, Path(repo_id).rglob("*"))),
        "file_or_path_exists": lambda model, config_name, **_: Path(model, config_name).exists(),
        "ConfigFormat": SimpleNamespace(AUTO="auto", HF="hf", MISTRAL="mistral"),
        "LoadFormat": SimpleNamespace(AUTO="auto"),
        "HF_CONFIG_NAME": "config.json",
        **dict.fromkeys(["revision", "is_gguf", "_is_gguf", "_is_remote_gguf"]),
    }

    def chooser(owner: ast.FunctionDef, variable: str) -> _Chooser:
        """Runs the branch that gives `auto` a meaning."""
        branches = (x for x in owner.body if isinstance(x, ast.If))
        branch = next(x for x in branches if _tests_for_auto(x, variable))

        def is_mistral(folder: Path) -> bool:
            names.update({variable: "auto", "model": folder, "model_name_or_path": folder})
            return bool(run([branch], names)[variable] == "mistral")

        return is_mistral

    return {
        "config": chooser(function(config, "get_config"), "config_format"),
        "weights": chooser(function(loader, "_prepare_weights"), "load_format"),
    }


def _tests_for_auto(branch: ast.If, variable: str) -> bool:
    test = ast.unparse(branch.test).lower()
    return test.startswith(f"{variable} == ") and "auto" in test


def _of_sglang(source: Source) -> dict[str, _Chooser]:
    files = source.files("srt/server_args.py", "srt/arg_groups/*.py", "srt/**/mistral_utils.py")
    trees = (parsed(x) for x in files if "is_mistral_native" in x.read_text(encoding="utf-8"))
    defined = {name.lstrip("_"): x for tree in trees for name, x in functions(tree).items()}
    if not (asked := [defined[name] for name in _IN_SGLANG if name in defined]):
        return {}
    is_native = run(asked, _MODULES | {"resolving_view": lambda x: x})[asked[-1].name]
    return {"weights": lambda x: is_native(SimpleNamespace(model_path=str(x), revision=None))}
