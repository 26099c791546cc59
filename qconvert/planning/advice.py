"""Where packed integers would serve the card better than what was asked for, and in which groups.

The advice is added to the remedy of the finding that it cures. Each scheme that it names has been
planned for this model and deployment, so it can be typed as it stands.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from qconvert.errors import QconvertError
from qconvert.findings import Finding
from qconvert.formats.packed_int import GROUPS
from qconvert.formats.schemes import UNQUANTIZED, W4A16, Scheme, packed
from qconvert.planning.gpu_memory import cache_tokens
from qconvert.planning.plan import Plan, reassigned

_WORTH_4_BITS = 2  # times the cache, for a model that fits as it is
_OF_GROUPS = ("shape-unsupported", "scheme-unsupported", "server-flag-needed")
# A scheme that meets one of these is no remedy.
_DRAWBACKS = ("server-flag-needed", "scheme-unconfirmed", "shape-unsupported", "little-quantized")


def with_advice(plan: Plan) -> Plan:
    if plan.scheme == UNQUANTIZED:
        return plan
    advisor = _Advisor(plan)
    return replace(plan, findings=[replace(x, fix=advisor.remedy(x)) for x in plan.findings])


class _Advisor:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.how = plan, plan.scheme.weights
        self.is_packed = plan.scheme.format.is_packed_in_words
        self._planned: dict[Scheme, Plan | None] = {}

    def remedy(self, finding: Finding) -> str:
        is_of_groups = self.is_packed and finding.code in _OF_GROUPS
        if is_of_groups and (others := self._other_kinds):
            use = f"use --scheme {' or '.join(x.scheme.name for x in others)}"
            return use if finding.code == "shape-unsupported" else f"{use}; or {finding.fix}"
        advice = self._advice(finding)
        return f"{finding.fix}; or {advice}" if advice else finding.fix

    def _advice(self, finding: Finding) -> str | None:
        if finding.code in ("memory-insufficient", "memory-tight"):
            return self._for_memory(must_fit=finding.severity == "error")
        if finding.code == "size-unreachable":
            return self._for_size()
        if self.is_packed or finding.severity == "note":
            return None
        if finding.code in ("scheme-fallback", "scheme-unsupported", "server-flag-needed"):
            return self._for_kernel(is_running=finding.code == "scheme-fallback")
        return None

    def _for_memory(self, must_fit: bool) -> str | None:
        if self.plan.budget or (self.plan.scheme.is_sub_byte and not must_fit):
            return None
        plan = self.plan
        now, most = (
            cache_tokens(plan.padded, x, plan.deployment) or 0
            for x in (plan.load, plan.load.in_scheme(W4A16))
        )
        if most <= _WORTH_4_BITS * now:  # planning a large model again takes seconds
            return None
        if (other := self._first(4)) is None or other.scheme == plan.scheme:
            return None
        tokens = cache_tokens(other.padded, other.load, other.deployment) or 0
        if tokens <= _WORTH_4_BITS * now:
            return None
        return (
            f"use int4, --scheme {other.scheme.name}, which loses more than 8 bits but fits at "
            f"tp {other.deployment.tp} with room for {tokens:,} tokens of cache"
        )

    def _for_size(self) -> str | None:
        budget, other = self.plan.budget, self._first(4)
        if budget and other and other.output_bytes < budget.nbytes and not self.is_packed:
            return f"use --scheme {other.scheme.name}, which is smaller"
        return None

    def _for_kernel(self, is_running: bool) -> str | None:
        if (other := self._first(4 if self.plan.scheme.is_sub_byte else 8)) is None:
            return None
        use, where = f"use --scheme {other.scheme.name}", self.plan.deployment.target_name
        if not is_running:
            return f"{use}, which runs on {where} as it is, with 16-bit inputs"
        if not self.plan.scheme.is_sub_byte:
            return f"{use}, which is as large and computes in 16 bits too, but loses less"
        saved = 1 - other.output_bytes / self.plan.output_bytes
        smaller = f", and {saved:.0%} smaller" * (saved >= 0.01)
        return f"{use}, the usual 4 bits on {where}: it is meant for 16-bit arithmetic{smaller}"

    @cached_property
    def _other_kinds(self) -> list[Plan]:
        """With other groups, or else without zero points. A scale for each row loses most."""
        for symmetric in dict.fromkeys((self.how.symmetric, True)):
            groups = (*sorted(GROUPS, reverse=True), 0)
            kinds = (packed(self.how.bits, x, symmetric) for x in groups)
            others = (x for x in kinds if x != self.plan.scheme)
            if found := list(self._working(others, may_overflow=True)):
                return found
        return []

    def _first(self, bits: int) -> Plan | None:
        """In the largest groups that the model takes. At 8 bits, whole rows do nearly as well."""
        groups = (*sorted(GROUPS, reverse=True), *[0] * (bits == 8))
        return next(self._working(packed(bits, x) for x in groups), None)

    def _working(self, schemes: Iterator[Scheme], may_overflow: bool = False) -> Iterator[Plan]:
        for made in filter(None, map(self._plan_in, schemes)):
            codes = {x.code for x in made.findings if x.severity == "error" or x.code in _DRAWBACKS}
            if not codes - ({"memory-insufficient"} if may_overflow else set()):
                yield made

    def _plan_in(self, scheme: Scheme) -> Plan | None:
        if scheme not in self._planned:
            try:
                self._planned[scheme] = reassigned(replace(self.plan, scheme=scheme), {})
            except QconvertError:
                self._planned[scheme] = None
        return self._planned[scheme]
