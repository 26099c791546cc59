"""What every form of report says of serving: the command's terms, the cards, and the speed."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from qconvert.servers.versions import parse_server
from qconvert.targets.gpus import usable_memory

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


def card_label(entry: Mapping[str, Any]) -> str:
    """Of an entry of `capacity`. It states a memory that the name does not tell."""
    is_told = usable_memory(entry["card"]) == entry["gpu_memory"]
    return str(entry["card"]) + f" with {entry['gpu_memory'] / 2**30:.3g} GiB" * (not is_told)


def tightest_card(capacity: Sequence[Mapping[str, Any]]) -> Mapping[str, Any] | None:
    """Of a fleet's cards, the smallest decides how it is served."""
    return min(capacity, key=lambda x: x["gpu_memory"], default=None)


def about(tokens: int) -> str:
    """To three digits: the servers' own reserves are only estimated."""
    return f"{round(tokens, 3 - len(str(tokens))):,}"


def on_cards(count: int) -> str:
    return f"{count} card{'s' * (count > 1)}"


def capacity_lines(capacity: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, str]]:
    """What quantizing buys on each card: each line's label and text."""
    for entry in capacity:
        before, after, card = entry["before"], entry["after"], card_label(entry)
        card += " (an example; name yours in --target)" * entry["is_example"]
        if not after["cards"]:
            yield "cards", f"no number of {card} serves it as it is"
            continue
        if before["cards"] == after["cards"]:
            then = "as in 16 bits"
        elif before["cards"]:
            then = f"where 16 bits need {before['cards']}"
        else:
            then = "where no number serves 16 bits"
        yield "cards", f"{after['cards']} x {card}, {then}"
        if now := after["cache_tokens"]:
            line = f"about {about(now)} tokens on {on_cards(entry['tp'])}"
            if (left := before["cache_tokens"]) and left != now:
                line += f", where 16 bits leave {about(left)} ({now / left:.1f}x)"
            fewest = after["cards"]
            if fewest < entry["tp"] and fewest != before["cards"]:  # the cards that it saves
                line += f"; about {about(after['by_tp'][str(fewest)])} on {on_cards(fewest)}"
            yield "cache", line


def speed_lines(endpoint: Mapping[str, Any] | None) -> Iterator[tuple[str, str]]:
    """Only a server's own answers tell a speed."""
    if speed := (endpoint or {}).get("speed"):
        how = f"the median of {speed['replies']} short replies, asked one at a time"
        yield "speed", f"{speed['tokens_per_second']:,.1f} tokens a second on that server: {how}"
