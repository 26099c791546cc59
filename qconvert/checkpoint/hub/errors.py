"""Why the Hub failed or refused, in its own words, and what to do about each kind."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from huggingface_hub import errors, get_token
from huggingface_hub.utils import hf_raise_for_status

from qconvert.checkpoint.output.redaction import TOKEN
from qconvert.errors import QconvertError
from qconvert.retries import TransientError

LOG_IN = "run `hf auth login` or set HF_TOKEN"

_LONGEST_QUOTE = 500
_FULL = re.compile(r"quota|storage (limit|space)", re.IGNORECASE)


@dataclass(frozen=True)
class Reason:
    """`error` is the one that tells most; `status` is None if no answer came."""

    error: BaseException
    status: int | None
    text: str

    @property
    def is_limit(self) -> bool:
        headers = getattr(getattr(self.error, "response", None), "headers", {})
        return self.status == 429 or headers.get("X-Error-Code") == "EgressLimitReached"

    @property
    def is_refusal(self) -> bool:
        """The Hub works, and says no."""
        if isinstance(self.error, TransientError) or self.is_limit:
            return False
        return 400 <= (self.status or 0) < 500 or isinstance(self.error, errors.HFValidationError)


class HubFailure(QconvertError):
    """The Hub could not be asked, or refused."""

    reason: Reason


def failure(reason: Reason, message: str, hint: str) -> HubFailure:
    error = HubFailure(message, hint)
    error.reason = reason
    return error


def causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def reason_for(error: BaseException) -> Reason:
    """The libraries wrap the Hub's answer in errors of their own, such as "not in the cache"."""
    for cause in causes(error):
        if isinstance(cause, TransientError):
            return Reason(cause, cause.status, str(cause))
        if isinstance(cause, errors.OfflineModeIsEnabled):
            return Reason(cause, None, "HF_HUB_OFFLINE is set")
        if isinstance(cause, errors.HfHubHTTPError):
            status = cause.response.status_code
            return Reason(cause, status, _answer(status, cause.server_message))
    return Reason(error, None, quoted(str(error) or type(error).__name__))


def said_in(response: Any) -> str:
    """Of an answer that is an error."""
    with suppress(Exception):  # the library takes any JSON for an object
        try:
            hf_raise_for_status(response)
        except errors.HfHubHTTPError as error:
            return _answer(response.status_code, error.server_message)
    return _answer(response.status_code, None)


def _answer(status: int, said: str | None) -> str:
    return f"HTTP {status}" + (f": {quoted(said)}" if said else "")


def quoted(text: str) -> str:
    """One line that cannot steer a terminal. Tokens go before it is cut, or half could stay."""
    if token := get_token():
        text = text.replace(token, "...")
    line = " ".join(TOKEN.sub("...", text).split())
    line = line[:_LONGEST_QUOTE] + "..." * (len(line) > _LONGEST_QUOTE)
    return "".join(x if x.isprintable() else "?" for x in line)


def remedy(reason: Reason, access: str) -> str:
    """`access` is the hint for a token that is missing, or may not do this."""
    error, status = reason.error, reason.status
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "unset HF_HUB_OFFLINE"
    if reason.is_limit:
        asked = error.asked if isinstance(error, TransientError) else None
        when = f"in {asked:.0f} s" if asked else "later"
        higher = "a paid account has" if get_token() else f"{LOG_IN} for"
        return f"the Hub limits your use: try again {when}; {higher} a higher limit"
    if isinstance(error, OSError) and error.errno:
        return "check the disk's free space and permissions"
    if status in (402, 507) or _FULL.search(reason.text):
        return "free some storage on the Hub, raise the account's quota, or use another account"
    if isinstance(error, errors.DisabledRepoError):
        return "the Hub has disabled this repository: use another"
    if status in (401, 403, 404):
        return access
    if reason.is_refusal:
        return "correct what the Hub objects to"
    if status:
        return "the fault is the Hub's: try again later, and see https://status.huggingface.co"
    return "check the network, and any proxy or HF_ENDPOINT"
