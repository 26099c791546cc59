"""The user's --server-command, as a shell line with the checkpoint and a port filled in.

The line is the user's own, so a shell runs it: `~`, `$TOKEN` and `VAR=value` work as typed.
What is filled in is not theirs, and is never left for the shell to interpret.
"""

import json
import os
import re
import shlex
import shutil
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile, takewhile
from pathlib import Path

from qconvert.errors import QconvertError

HOST = "127.0.0.1"

_NAMES = ("checkpoint", "port", "flags")
_PLACEHOLDER = re.compile(r"(?<![${])\{ *([A-Za-z_]+) *\}")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_PART = re.compile(rf'{_QUOTED.pattern}|{_PLACEHOLDER.pattern}|\{{(?= *")', re.DOTALL)
_PLAIN_WORD = re.compile(r"""["'][\w@%+=:,./${}-]*["']""")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_OPERATOR = re.compile(r"[|&;<>()`#\n]")
_CONTAINER = re.compile(
    r"(?<![\w./~-])((?:sudo +(?:-\w+ +)*)?[\w./~-]*(?:docker|podman|nerdctl)) +(?:container +)?run "
)
_UNSTOPPABLE = re.compile(r" (-[dit]*[dt][dit]*|--detach|--tty)(?= )")
_HOST_NETWORK = re.compile(r" --net(?:work)?[= ]+host\b")
_PUBLISHED = re.compile(r" (?:-p|--publish)[= ]*[\"']?(?:[\d.]+:)?(\d+):\d+")
_PORT_FLAG = re.compile(r"(?<= )--port[= ]+[\"']?(\d+|\{port\})")
_OTHER_HOST = re.compile(r" --host[= ]+[\"']?(?!127\.0\.0\.1|0\.0\.0\.0|localhost)(\w[\w.-]*)")
_SERVER = re.compile(r"\b(vllm|sglang)(?: +serve\b|\.\w)")
_KEY = re.compile(r"(?:--api[-_]key[= ]+|\bVLLM_API_KEY=)[\"']?([^\s\"']+)")
_EXAMPLE = "such as 'vllm serve {checkpoint} --port {port} {flags}'"


@dataclass(frozen=True)
class Template:
    """`port` is the one that the line names, if it has no `{port}`. `key` lets us in."""

    text: str
    port: int | None = None
    key: str | None = None

    def has(self, name: str) -> bool:
        return f"{{{name}}}" in self.text

    @property
    def server(self) -> str | None:
        """The one that it starts in so many words. A folder or an image may bear another's name."""
        return found[1] if (found := _SERVER.search(self.text)) else None

    @property
    def program(self) -> str | None:
        """Its name, unless only a shell can tell, or it runs a container."""
        return None if _CONTAINER.search(self.text) else _program(self.text)

    def filled(self, checkpoint: str, port: str, flags: Sequence[str], scratch: Path) -> str:
        values = {"checkpoint": [checkpoint], "port": [port], "flags": list(flags)}
        values["cidfile"] = [str(scratch / "container")]
        text = self.text
        if "--cidfile" not in text:
            text = _CONTAINER.sub(r"\g<0>--cidfile={cidfile} ", text, count=1)
        return "".join(_filled(text, values, scratch))

    def afterwards(self, scratch: Path) -> str | None:
        """A container outlives its client, and its first process may ignore SIGTERM."""
        if found := _CONTAINER.search(self.text):
            own = re.search(r"--cidfile[= ]+(\S+)", self.text)
            file = own[1] if own else shlex.quote(str(scratch / "container"))
            return f'test -s {file} && {found[1]} kill "$(cat {file})"'
        return None


def read_template(typed: str) -> Template:
    """Raises QconvertError for a line that could not work. No error quotes it: it may hold keys."""
    text = re.sub(r"\\[ \t]*\r?\n", " ", typed).replace("\r\n", "\n").strip()
    text = _PLACEHOLDER.sub(_known_placeholder, text)
    if not text or re.search("[\"']", _QUOTED.sub("", text)):
        why = "has a quote that is not closed" if text else "is empty"
        raise QconvertError(f"--server-command {why}", f"give one command line, {_EXAMPLE}")
    if (program := _program(text)) and not shutil.which(program):
        message = f"--server-command: there is no program {program}"
        raise QconvertError(message, "install it, or give its whole path")
    container = _CONTAINER.search(text)
    if container and (flag := _UNSTOPPABLE.search(text, container.end() - 1)):
        message = f"--server-command has {flag[1]}, but qconvert must read the container's output"
        raise QconvertError(message, f"drop {flag[1]}: it needs no terminal, and must not detach")
    key = found[1] if (found := _KEY.search(text)) else None
    text, port = _with_port(text, is_apart=bool(container and not _HOST_NETWORK.search(text)))
    return Template(text, port, key and os.path.expandvars(key))


def _known_placeholder(found: re.Match[str]) -> str:
    if found[1].lower() not in _NAMES:
        message = f"--server-command has {found[0]}, which qconvert cannot fill in"
        raise QconvertError(message, "use {checkpoint}, {port} or {flags}")
    return f"{{{found[1].lower()}}}"


def _is_simple(text: str) -> bool:
    return not _OPERATOR.search(_QUOTED.sub("", text))


def _program(text: str) -> str | None:
    if not _is_simple(text) or "PATH=" in text:
        return None
    first = next(dropwhile(_ASSIGNMENT.match, shlex.split(text)), "")
    name = os.path.expandvars(Path(first).expanduser() if first.startswith("~/") else first)
    return None if name == "exec" or re.search(r"[${~]", name) else name


def _with_port(text: str, is_apart: bool) -> tuple[str, int | None]:
    """`is_apart` if the server has a network of its own, in which it must not keep to loopback."""
    if not is_apart and (host := _OTHER_HOST.search(text)):
        message = f"--server-command listens on {host[1]}, but qconvert asks on loopback"
        raise QconvertError(message, f"write --host {HOST}")
    named = (_PUBLISHED if is_apart else _PORT_FLAG).search(text)
    is_added = "{port}" not in text and not named
    if is_added and (is_apart or not _is_simple(text) or re.search(r" --port\b", text)):
        how = f"-p {HOST}:{{port}}:8000 after `run`" if is_apart else "--port {port} in it"
        raise QconvertError("--server-command does not say where the server listens", f"put {how}")
    text += " --port {port}" * is_added
    # vLLM would listen on every interface.
    if (is_added or _SERVER.search(text)) and not is_apart and not re.search(r" --host\b", text):
        text = _PORT_FLAG.sub(rf"--host {HOST} \g<0>", text, count=1)
    return text, int(named[1]) if named and "{port}" not in text else None


def _filled(text: str, values: dict[str, list[str]], scratch: Path) -> Iterator[str]:
    at = 0
    while found := _PART.search(text, at):
        part, end = found[0], found.end()
        if part == "{":  # JSON, whose quotes there was no way to quote once more
            with suppress(ValueError):
                end = json.JSONDecoder().raw_decode(text, found.start())[1]
                part = shlex.quote(text[found.start() : end])
        if found[1]:
            part = shlex.join(values[found[1]])
        elif part[0] in "\"'":
            part = _filled_in_quotes(part, values, scratch)
        yield text[at : found.start()] + part
        at = end
    yield text[at:]


def _filled_in_quotes(quoted: str, values: dict[str, list[str]], scratch: Path) -> str:
    """Within more than a word, another shell or a JSON parser may read the value again."""
    quote, is_word = quoted[0], _PLAIN_WORD.fullmatch(quoted)

    def value(found: re.Match[str]) -> str:
        words = values[found[1]]
        if not is_word and found[1] == "checkpoint" and shlex.quote(words[0]) != words[0]:
            with suppress(FileExistsError):
                (scratch / "checkpoint").symlink_to(words[0])
            words = [str(scratch / "checkpoint")]
        text = shlex.join(words)
        return quote + (text if is_word else shlex.quote(text)) + quote

    return _PLACEHOLDER.sub(value, quoted)


def split_command(command: str) -> tuple[dict[str, str], list[str], list[str]]:
    """A report's serve command: its variables, the words that name the model, and its flags."""
    words = shlex.split(command)
    settings = list(takewhile(_ASSIGNMENT.match, words))
    is_flagged = "--model-path" in words
    start = words.index("--model-path") if is_flagged else words.index("serve") + 1
    end = start + 1 + is_flagged
    variables = {name: value for name, _, value in (x.partition("=") for x in settings)}
    return variables, words[start:end], words[end:]


def free_port(wanted: int | None) -> int:
    """What already listens there would be judged in place of the new server."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, wanted or 0))
        except (OSError, OverflowError) as error:
            message = f"the port {wanted} of --server-command is not free: {error}"
            hint = "write {port} in its place, or judge the server that is there with --endpoint"
            raise QconvertError(message, hint) from error
        return int(probe.getsockname()[1])
