"""Renders chat templates in Jinja's sandbox, as transformers does, without loading it.

It is run as a script, in a process of its own: the sandbox bounds neither time nor memory.
Standard input is a JSON list of `[template, variables]`. The output has the text of each, or null.
"""

import json
import re
import resource
import sys
from contextlib import suppress
from datetime import date
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

_SECONDS = 5
_BYTES = 1 << 30
_LONGEST_TEXT = 1 << 18
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation\b")  # transformers' own extension


def in_plain_jinja(template: str) -> str:
    return _GENERATION_TAG.sub(r"\1with", template)


def environment() -> ImmutableSandboxedEnvironment:
    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    made = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    made.filters["tojson"] = to_json
    made.globals.update(raise_exception=refuse, strftime_now=date.today().strftime)
    return made


@cache
def _compiled(template: str) -> Template:
    return environment().from_string(in_plain_jinja(template))


def _render(template: str, variables: dict[str, Any]) -> str | None:
    try:
        return _compiled(template).render(variables)[:_LONGEST_TEXT]
    except Exception:  # a template can raise anything
        return None


if __name__ == "__main__":
    for limit, most in ((resource.RLIMIT_CPU, _SECONDS), (resource.RLIMIT_AS, _BYTES)):
        with suppress(ValueError, OSError):  # it is lower already, or this system has none
            resource.setrlimit(limit, (most, most))
    json.dump([_render(*request) for request in json.load(sys.stdin)], sys.stdout)
