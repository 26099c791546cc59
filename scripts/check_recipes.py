"""Runs each distinct recipe of a checkout of llm-compressor on a tiny model, and verifies it.

python -m scripts.check_recipes CHECKOUT --work FOLDER [--only PATTERN] [--iterations N]

It executes the statements that build each example's recipe, so give it only a checkout that you
trust. What has passed is noted in FOLDER, and is not run again.
"""

import argparse
import ast
import copy
import io
import json
import re
import shutil
import sys
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import yaml

import qconvert
from scripts.sweep import configs
from scripts.sweep.build import Built, cached
from scripts.sweep.entries import FACTS
from scripts.sweep.sounds import write_sounds

# The sweep's type for an example's model. The first pattern in its name counts.
_TYPES = {
    "llama-4": "llama4",
    "whisper": "whisper",
    "qwen2-audio": "qwen2_audio",
    "qwen3-omni": "qwen3_omni_moe_thinker",
    r"qwen3-vl-\w+-a\d": "qwen3_vl_moe",
    "qwen3-vl": "qwen3_vl",
    r"qwen2\.5-vl": "qwen2_5_vl",
    "qwen2-vl": "qwen2_vl",
    "qwen3-next": "qwen3_next",
    r"qwen3\.\d-[\w.]+-a\d": "qwen3_5_moe",
    r"qwen3\.\d": "qwen3_5",
    r"qwen3-(coder-)?\w+-a\d": "qwen3_moe",
    r"qwen1\.5-moe": "qwen2_moe",
    "qwen3": "qwen3",
    "qwen2": "qwen2",
    "gemma-4-12b": "gemma4_unified",
    "gemma-4": "gemma4",
    "gemma-3|medgemma": "gemma3",
    "gemma-2": "gemma2",
    "deepseek-v4": "deepseek_v4",
    r"deepseek-v3\.2": "deepseek_v32",
    "deepseek|kimi|moonlight": "deepseek_v3",
    "glm-5": "glm_moe_dsa",
    "glm-4": "glm4_moe",
    "granite-4": "granitemoehybrid",
    "powermoe": "granitemoe",
    "nemotron": "nemotron_h",
    "mistral-small": "mistral3",
    "llava|pixtral|vision-instruct": "llava",
    "north-mini": "cohere2_moe",
    "trinity": "afmoe",
    "step-3": "step3p7",
    "hy3": "hy_v3",
    "phi-3": "phi3",
    **{name: name for name in ("idefics3", "internvl", "mixtral", "mellum")},
}
# A recipe names no GPU or release, so it gets the first of these that serves it.
_DEPLOYMENTS = (("b200", None), ("h100", None), ("a100", None), ("a100", "vllm==0.29"))
_SHORT: dict[str, Any] = {"samples": 2, "seq_len": 32}


@dataclass(frozen=True)
class Example:
    name: str
    text: str
    model_type: str


def examples(checkout: Path) -> Iterator[Example]:
    scripts = *checkout.glob("examples/*.py"), *checkout.glob("examples/[!.]*/**/*.py")
    for path in sorted(scripts):  # the hidden folder has templates
        tree = ast.parse(path.read_text())
        name = str(path.relative_to(checkout))
        try:
            if (text := _recipe_in(tree)) is not None:
                yield Example(name, text, _model_type(tree))
        except (ValueError, TypeError, ImportError) as error:  # one needs its model to be built
            print(f"No recipe could be built from {name}: {error!s:.60}", file=sys.stderr)
    for folder in ("examples", "tests/e2e/recipes"):
        for path in sorted((checkout / folder).rglob("*.yaml")):
            yield Example(str(path.relative_to(checkout)), path.read_text(), "llama")


def _recipe_in(tree: ast.Module) -> str | None:
    """As llm-compressor saves it. Only the statements that `recipe` depends on are run."""
    from llmcompressor.recipe import Recipe

    kinds = (ast.Assign, ast.ImportFrom, ast.Import)
    statements = sorted((x for x in ast.walk(tree) if isinstance(x, kinds)), key=lambda x: x.lineno)
    wanted: set[str] = {"recipe"}
    needed: list[ast.Assign | ast.ImportFrom | ast.Import] = []
    for statement in reversed(statements):
        if not isinstance(statement, ast.Assign):
            statement.names = [x for x in statement.names if (x.asname or x.name) in wanted]
            needed += [statement] * bool(statement.names)
        elif _names(statement.targets[0]) & wanted:
            wanted |= _names(statement.value) - {"args"}
            needed.append(statement)
    scope: dict[str, Any] = {"args": _default_arguments(tree)}
    for statement in reversed(needed):
        exec(ast.unparse(statement), scope)
        if isinstance(statement, ast.ImportFrom):  # some examples change a preset in place
            presets = (x.name for x in statement.names if isinstance(scope.get(x.name), dict))
            scope |= {name: copy.deepcopy(scope[name]) for name in presets}
    recipe = scope.get("recipe")
    if recipe is None or isinstance(recipe, str):
        return recipe
    return str(Recipe.create_instance(recipe).yaml())


def _names(node: ast.AST) -> set[str]:
    return {x.id for x in ast.walk(node) if isinstance(x, ast.Name)}


def _default_arguments(tree: ast.Module) -> argparse.Namespace:
    found = {}
    for call in (x for x in ast.walk(tree) if isinstance(x, ast.Call)):
        if getattr(call.func, "attr", "") == "add_argument":
            name = ast.literal_eval(call.args[0]).lstrip("-").replace("-", "_")
            default = next((x.value for x in call.keywords if x.arg == "default"), None)
            with suppress(ValueError):
                found[name] = default and ast.literal_eval(default)
    return argparse.Namespace(**found)


def _model_type(tree: ast.Module) -> str:
    texts = (x.value for x in ast.walk(tree) if isinstance(x, ast.Constant))
    ids = [x.lower() for x in texts if isinstance(x, str) and re.fullmatch(r"[\w-]+/[\w.-]+", x)]
    return next((_TYPES[x] for name in ids for x in _TYPES if re.search(x, name)), "llama")


def distinct(found: list[Example]) -> list[Example]:
    """The first of those that differ only in their layout."""
    by_content: dict[str, Example] = {}
    for example in found:
        content = yaml.load(example.text, yaml.BaseLoader)
        by_content.setdefault(json.dumps(list(content.values()), sort_keys=True), example)
    return list(by_content.values())


def _model_for(example: Example, work: Path) -> Built:
    """Some recipes ignore the first three blocks, which are all that a tiny model has."""
    if not re.search(r"layers\W+(2\.|0-2\])", example.text):
        return cached(example.model_type, work / "models")
    facts = FACTS["config"].setdefault(example.model_type, {})
    kinds = {key: x[:1] * (4 - len(x)) + x for key, x in facts.items() if key.endswith("_types")}
    with patch.object(configs, "LEAST_LAYERS", 4), patch.dict(facts, kinds):
        return cached(example.model_type, work / "deeper")


def try_example(example: Example, work: Path, iterations: int | None) -> tuple[str, str]:
    """`pass`, `refused`, or what else became of it; and the details."""
    built = _model_for(example, work)
    model = built.folder
    text = example.text
    if iterations is not None:
        text = re.sub(r"\biters: [1-9]\d*", f"iters: {iterations}", text)
    (recipe := work / "recipe.yaml").write_text(text)
    options: dict[str, Any] = {"method": recipe, **_SHORT}
    if built.takes_audio:
        options["calibration"] = write_sounds(work / "sounds", 2)
    refusals = []
    for target, server in _DEPLOYMENTS:
        shutil.rmtree(work / "output", ignore_errors=True)
        try:
            report = qconvert.quantize(
                model, output=work / "output", target=target, server=server, **options
            )
        except qconvert.QconvertError as error:
            if str(error).startswith("llmcompressor"):  # another GPU would change nothing
                return "refused" if "cannot take" in str(error) else "stopped", str(error)
            refusals.append(str(error).removeprefix(f"{recipe}: "))
            continue
        errors = "; ".join(x.message for x in report.findings if x.severity == "error")
        if not (work / "output").exists():
            refusals.append(errors)
            continue
        notes = {x.code for x in report.findings} & {"scheme-substituted", "little-quantized"}
        details = [*report.schemes, target, server, *sorted(notes), errors, *report.skipped]
        return report.verdict, ", ".join(filter(None, details))
    return "refused", refusals[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--only", default="", help="a regular expression for the examples' paths")
    parser.add_argument("--iterations", type=int, help="in place of AutoRound's `iters`")
    given = parser.parse_args()
    work, noted = given.work.resolve(), given.work / "results.json"
    work.mkdir(parents=True, exist_ok=True)
    results = json.loads(noted.read_text()) if noted.exists() else {}
    warnings.simplefilter("ignore")
    with redirect_stdout(io.StringIO()):
        found = list(examples(given.checkout))
    chosen = [x for x in distinct(found) if re.search(given.only, x.name)]
    for example in sorted(chosen, key=lambda x: "AutoRound" in x.text):  # the slow ones go last
        start = time.process_time()
        if results.get(example.name, [""])[0] != "pass":
            with redirect_stderr(io.StringIO()):
                try:
                    results[example.name] = try_example(example, work, given.iterations)
                except Exception:  # the others are still worth trying
                    results[example.name] = "crashed", traceback.format_exc(-3)
            noted.write_text(json.dumps(results, indent=1))
        outcome, details = results[example.name]
        seconds = time.process_time() - start
        print(f"{outcome} {example.name} ({example.model_type}, {seconds:.0f} s): {details}")
    counts = Counter(results[x.name][0] for x in chosen)
    print(f"{len(found)} recipes, {len(distinct(found))} distinct. Of those tried: {dict(counts)}")
    raise SystemExit(int(bool(counts.keys() - {"pass", "refused"})))


if __name__ == "__main__":
    main()
