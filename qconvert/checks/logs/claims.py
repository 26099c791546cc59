"""What the author of a report says: which release worked, and who made the checkpoint."""

import re
from collections.abc import Iterator
from typing import Literal

Claim = Literal["fails_in", "works_in", "home_made"]

_VERSION = r"v?([01]\.\d{1,3}(?:\.\d{1,3})?(?:\.?(?:post|rc|dev)\d{1,6})?)"
_SERVER = r"(?:vllm|sglang)(?:-openai)?(?: version)?[ =:*`|-]{1,8}"
_CLAUSE_END = re.compile(r"[.;!?](?:\s|$)|\n|,? (?:but|while|whereas|however)\b|, and ", re.I)
_UPGRADE = re.compile(
    rf"\b(?:after|since) (?:\w{{1,10}} )?up(?:grad|dat)\w{{1,3}} (?:{_SERVER})?"
    rf"from (?:{_SERVER})?`?{_VERSION}`? to (?:{_SERVER})?`?{_VERSION}",
    re.I,
)
# A bare number counts only after words that leave no room for another library's name.
_BARE = r"(?:\b(?:in|with|on|under|back to|downgrading to) (?:version )?|^ ?)`?"
_RELEASE = re.compile(rf"(?:{_SERVER}|{_BARE}){_VERSION}", re.I)
_WORKS = re.compile(r"(?i)\bwork(?:s|ed)?\b|\b(?:fine|successfully|no (?:problem|issue|error))")
_FAILS = re.compile(r"(?i)n't\b|\b(?:not|cannot|no longer|never|stop|fail|crash|bre?[ao]k|should)")
_HOME_MADE = re.compile(
    r"\b(?:I|we)(?:'ve| have| had)?(?: just| then| also)? (?:quanti[sz]ed|fine-?tuned|merged"
    r"|converted|exported|trained|pruned|saved|compressed|edited)\b"
    r"|\bafter (?:quanti[sz]|fine-?tun|merg|convert|export|train|SFT)"
    r"|\b(?:my|our) (?:own )?(?:quanti[sz]ed|fine-?tuned|merged)|save_pretrained\(|\boneshot\(",
    re.I,
)


def claims_in(text: str) -> Iterator[tuple[Claim, str]]:
    if made := _HOME_MADE.search(text):
        yield "home_made", made[0]
    for clause in _CLAUSE_END.split(text):
        if upgrade := _UPGRADE.search(clause):
            yield "works_in", upgrade[1]
            yield "fails_in", upgrade[2]
        elif named := _RELEASE.search(clause):
            if _FAILS.search(clause):
                yield "fails_in", named[1]
            elif _WORKS.search(clause):
                yield "works_in", named[1]
