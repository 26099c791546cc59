"""Builds a command's flags from its class in options.py."""

import os
from collections.abc import Callable
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from qconvert.errors import QconvertError
from qconvert.options import REQUIRED, Option, Options, PageOptions, flag

Function = Callable[..., None]

# These say how to print, so the Python functions do not take them.
Verbose = Annotated[bool, typer.Option("--verbose", help="Print the detail too.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]


def with_flags(*kinds: type[Options]) -> Callable[[Function], Function]:
    """For a function with `**given`, which then holds every option of `kinds` by keyword."""
    declared = [x for kind in kinds for x in kind.declared().values()]
    required_first = sorted(declared, key=lambda x: (x.is_keyword, x.default is not REQUIRED))

    def decorate(function: Function) -> Function:
        *own, _ = signature(function).parameters.values()
        parameters = [*map(_parameter, required_first), *own]
        vars(function)["__signature__"] = signature(function).replace(parameters=parameters)
        return function

    return decorate


def _parameter(option: Option) -> Parameter:
    kind: Any = next((x for x in (bool, int, float) if x in option.types), str)
    kind = str if option.is_share else kind
    kind = Path if option.metavar in ("FILE", "DIR") else list[str] if option.repeats else kind
    settings: dict[str, Any] = {"help": option.help, "metavar": option.metavar}
    if option.name in PageOptions.__dataclass_fields__:
        settings |= {"dir_okay": False, "callback": _writable}
    flags = option.flags or [flag(option.name)]
    about = typer.Option(*flags, **settings) if option.is_keyword else typer.Argument(**settings)
    default = None if option.default == () else option.default
    annotation = Annotated[kind, about]
    return Parameter(option.name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _writable(option: typer.CallbackParam, path: Path | None) -> Path | None:
    """Checked before the work, whose report would be lost at its end."""
    if path is not None:
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not folder.is_dir() or not os.access(path if path.exists() else folder, os.W_OK):
            raise QconvertError(f"--{option.name} cannot write {path}", "choose another path")
    return path
