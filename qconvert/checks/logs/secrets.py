"""Keeps tokens, keys and passwords out of what is quoted from a log."""

import re
from collections.abc import Iterable

from qconvert.checkpoint.output.redaction import TOKEN

_HIDDEN = "***"
_KNOWN_FORMS = re.compile(
    rf"{TOKEN.pattern}|\bhf_(?![a-z_]+\b)\w{{8,}}|\b(?:sk|nvapi|glpat|xox[abp])-[\w-]{{8,}}"
    r"|\beyJ[\w-]{10,}\.[\w.-]{10,}"
)
_NAMED = re.compile(
    r"""(?: (?: api[-_]?keys? | access[-_]key(?:[-_]id)? | secret(?:[-_]key)? | passw(?:or)?d
              | (?:hf|hub|auth|access|api|security)[-_]token | (?<![\w-])token(?=['"]?[=:])
              | [?&](?:x-amz-)?(?:signature|sig|credential|key) )
            ['"]?\ ?[=:]\ {0,2}\[?['"]?
          | --(?:[a-z-]{0,20}(?:api[-_]key|password|secret)|hf[-_]token|token)\ {1,4}['"]?
          | \bBearer\ | Authorization['"]?:\ ['"]?(?:Basic|Token)[ ]
          | ://[^\s/:@]{0,100}:(?=[^\s/@]{1,200}@) )
        (?!(?:None|True|False)\b) (?P<value>[^\s'"&@,\]]{1,2000}(?:',\ '[^\s']{1,200}(?='[,\]]))*)
    """,
    re.I | re.X,
)
_LEAST_LENGTH = 6  # a shorter value is hidden only where it is named
_MOST_KEPT = 100


def secrets_in(text: str) -> list[str]:
    """The values that a text names as secret. An error may repeat one without its name."""
    values = dict.fromkeys(
        x for found in _NAMED.finditer(text) for x in found["value"].split("', '")
    )
    return [x for x in values if len(x) >= _LEAST_LENGTH][:_MOST_KEPT]


def without_secrets(text: str, known: Iterable[str] = ()) -> str:
    for secret in known:
        text = text.replace(secret, _HIDDEN)
    text = _NAMED.sub(lambda x: x[0].removesuffix(x["value"]) + _HIDDEN, text)
    return _KNOWN_FORMS.sub(_HIDDEN, text)
