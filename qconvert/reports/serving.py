"""What every form of report says around a serve command, from the report's `serve_terms`."""

from collections.abc import Iterator, Mapping
from typing import Any

from qconvert.servers.versions import parse_server

Terms = Mapping[str, Any] | None


def releases(terms: Terms) -> str:
    """Such as "vLLM 0.20.0 or later". Empty if the rules do not tell."""
    if not (terms and terms["release"]):
        return ""
    return parse_server(terms["release"]).title + " or later" * terms["or_later"]


def heading(terms: Terms) -> str:
    if terms and terms["is_doubted"]:
        return "It may not run, as the warnings say. To try it"
    return f"Serve it with {named}" if (named := releases(terms)) else "Serve it"


def remarks(terms: Terms) -> Iterator[str]:
    """How the command differs from the flags that were verified."""
    for change in terms["changed"] if terms else ():
        flag, asked, given = change["flag"], change["asked"], change["given"]
        if given not in (None, "auto"):
            how = f"has {flag} {given}" + f" in place of {asked}" * (asked != "auto")
        else:
            how = f"leaves out {flag}" + f" {asked}" * (asked != "auto")
        yield f"This command {how}, because of the warning {' and '.join(change['for'])}."
