"""Which server `--serve` starts, and the line that starts it."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from qconvert.checks.endpoint.address import Address, parse_address
from qconvert.checks.serve.command_line import (
    HOST,
    Template,
    free_port,
    read_template,
    split_command,
)
from qconvert.checks.serve.process import ShellLine, start_seconds
from qconvert.errors import QconvertError
from qconvert.models.layout import Layout
from qconvert.servers.base import TITLES, Release
from qconvert.servers.versions import named_by_itself, names_version, parse_server

_IMAGE_TAG = r"[\w-]*:v?(\d+\.\d+(?:\.\d+)?)"


@dataclass(frozen=True)
class Launcher:
    """`release` is the likeliest, until the server itself has said. It has one of the others."""

    release: Release
    template: Template | None = None
    program: tuple[str, ...] = ()  # in place of `vllm serve`

    @property
    def passes_checkpoint(self) -> bool:
        return not self.template or self.template.has("checkpoint")

    def check_fit(self, layout: Layout | None) -> None:
        """A draft's config may name its target, but a model's files do not choose what is run."""
        is_passed = self.template and (self.passes_checkpoint or self.template.has("flags"))
        if layout and layout.blueprint.draft and not is_passed:
            raise QconvertError(
                "--serve: a draft is served with its target model, which you must name",
                "add --server-command 'vllm serve TARGET_MODEL --port {port} {flags}'",
            )

    def address(self) -> Address:
        """With a port that is free now, and the key that the server will ask for."""
        url = f"http://{HOST}:{free_port(self.template.port if self.template else None)}"
        own = self.template.key if self.template else None
        return parse_address(url, own or os.environ.get("VLLM_API_KEY", "").strip())

    def describe(self, command: str) -> str:
        """The user's own line is not shown, since it may hold keys."""
        _, model, flags = split_command(command)
        if not self.template:
            return shlex.join([*self.program, *model, *flags])
        is_lacking = any(x.startswith("--") and x not in self.template.text for x in flags)
        advice = f"\n  The report's command has {shlex.join(flags)}: {{flags}} would pass that on"
        return "--server-command" + advice * (is_lacking and not self.template.has("flags"))

    def line(self, command: str, checkpoint: str, address: Address, scratch: Path) -> ShellLine:
        """`command` is the one that a report would print."""
        variables, model, flags = split_command(command)
        port = address.root.rpartition(":")[2]
        if self.template:
            text = self.template.filled(checkpoint, port, flags, scratch)
            return ShellLine(text, variables, self.template.afterwards(scratch))
        words = [*self.program, *model, *flags, "--host", HOST, "--port", port]
        return ShellLine(shlex.join(words), variables | {"VLLM_HOST_IP": HOST})

    def taken_from(self, command: str) -> object:
        """What of it reaches the server."""
        variables, _, flags = split_command(command)
        return variables, flags if not self.template or self.template.has("flags") else None


def find_launcher(command: str | None, named: str | None, recorded: str | None = None) -> Launcher:
    """Raises QconvertError if there is no server to start. `named` is --server.

    The server that a checkpoint was `recorded` for is only preferred.
    """
    start_seconds(0)  # a slip in its variable must not surface hours later
    wanted = parse_server(named or recorded)
    names = sorted(TITLES, key=lambda name: name != wanted.name)

    def likeliest(name: str, found: Release | None) -> Release:
        is_better = name == wanted.name and (not found or names_version(named))
        return wanted if is_better else found or parse_server(name)

    if command is not None:
        template = read_template(command)
        free_port(template.port)
        mentioned = next((x for x in names if x in template.text.lower()), wanted.name)
        name = wanted.name if named else template.server or mentioned
        tag = re.search(name + _IMAGE_TAG, template.text)
        found = named_by_itself(name, tag[1]) if tag else _beside(template.program, name)
        return Launcher(likeliest(name, found), template)
    for name in names[:1] if named else names:
        for program in _programs(name):
            return Launcher(likeliest(name, _beside(program[0], name)), program=program)
    absent = f"{wanted.name} is not" if named else "neither vllm nor sglang is"
    raise QconvertError(
        f"--serve: {absent} on the PATH",
        "add its environment's bin folder to the PATH, or say how to start it, as in "
        "--server-command '/path/to/vllm serve {checkpoint} --port {port} {flags}'",
    )


def _programs(name: str) -> Iterator[tuple[str, ...]]:
    if path := shutil.which(name):
        yield path, "serve"
    # Its older releases have no program of their own.
    elif name == "sglang" and (python := shutil.which("python3")) and _beside(python, name):
        yield python, "-m", "sglang.launch_server"


def _beside(program: str | None, name: str) -> Release | None:
    """The release in a program's own environment. Asking the program would take a minute."""
    if not (found := program and shutil.which(program)):
        return None
    for place in (Path(found).absolute(), Path(found).resolve()):
        for folder in place.parent.parent.glob(f"lib/python*/*-packages/{name}*.dist-info"):
            package = metadata.Distribution.at(folder)
            modules = (package.read_text("top_level.txt") or "").split()  # a fork has another name
            if folder.name.startswith(f"{name}-") or name in modules:
                return named_by_itself(name, package.version)
    return None
