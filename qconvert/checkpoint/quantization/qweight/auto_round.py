"""Intel's AutoRound under its own `quant_method`. Its integers are packed as GPTQ's or AWQ's."""

import re
from collections.abc import Mapping
from typing import Any

from qconvert.checkpoint.json_files import typed
from qconvert.checkpoint.quantization.config import method_of
from qconvert.checkpoint.quantization.declared import InvalidConfig, Quantization, UnknownFormat
from qconvert.checkpoint.quantization.qweight import awq, gptq
from qconvert.checkpoint.quantization.qweight.storage import Qweight, setting
from qconvert.formats.schemes import Scheme

_AS_GPTQ, _AS_AWQ = "auto_round:auto_gptq", "auto_round:auto_awq"
_IS_PATTERN = re.compile(r"[*+?^$()[\]{}|\\]")


class AutoRound(gptq.Gptq):
    name, title, config_file = "auto-round", "AutoRound", None

    def claims(self, raw: Mapping[str, Any]) -> bool:
        return method_of(raw) == "auto-round" and raw.get("packing_format") != _AS_AWQ

    def parse(self, raw: Mapping[str, Any]) -> Quantization:
        return _parse(self, raw, gptq.BITS)

    def ignores(self, declared: Quantization, name: str, fused_name: str) -> bool:
        return _ignores(declared, name, fused_name)


class AutoRoundAwq(awq.Awq):
    name, title, config_file = "auto-round-awq", "AutoRound as AWQ", None

    def claims(self, raw: Mapping[str, Any]) -> bool:
        return method_of(raw) == "auto-round" and raw.get("packing_format") == _AS_AWQ

    def parse(self, raw: Mapping[str, Any]) -> Quantization:
        return _parse(self, raw, (awq.BITS,))

    def ignores(self, declared: Quantization, name: str, fused_name: str) -> bool:
        return _ignores(declared, name, fused_name)


def _ignores(declared: Quantization, *names: str) -> bool:
    return any(declared.matcher.matches(entry, x) for entry in declared.ignore for x in names)


def _parse(dialect: Qweight, raw: Mapping[str, Any], widths: tuple[int, ...]) -> Quantization:
    """`extra_config` has the layers that differ. Blocks that it left alone show in the tensors."""

    def scheme_in(settings: Mapping[str, Any]) -> Scheme | None:
        bits, kind = setting(settings, ("bits",), int), settings.get("data_type", "int")
        if bits >= 16:
            return None
        if kind != "int" or bits not in widths or settings.get("act_bits") not in (None, 16, 32):
            raise UnknownFormat(f"it has AutoRound's {kind!r:.60} in {bits} bits, or rounds inputs")
        group = setting(settings, ("group_size",), int)
        return dialect.scheme(bits, group, setting(settings, ("sym",), bool, True))

    usual, extra = scheme_in(raw), typed(raw, "extra_config", dict, {})
    if (packing := raw.get("packing_format") or _AS_GPTQ) not in (_AS_GPTQ, _AS_AWQ):
        raise InvalidConfig(f"packing_format is {packing!r:.60}, not {_AS_GPTQ} or {_AS_AWQ}")
    own = {
        f"re:.*?(?:{key})" if _IS_PATTERN.search(key) else key: scheme_in(
            {**raw, **typed(extra, key, dict)}
        )
        for key in extra
    }
    targets = tuple((entry, x) for entry, x in (*own.items(), ("Linear", usual)) if x)
    ignore = tuple(entry for entry, scheme in own.items() if scheme is None)
    return Quantization(dialect, targets, ignore, skips_plain=True)
