"""AWQ, as AutoAWQ writes it with `version: gemm`, read as vLLM reads it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from qconvert import rules
from qconvert.checkpoint.json_files import strings
from qconvert.checkpoint.location import Location
from qconvert.checkpoint.quantization.base import built_name
from qconvert.checkpoint.quantization.config import find_object
from qconvert.checkpoint.quantization.declared import InvalidConfig, Quantization
from qconvert.checkpoint.quantization.packed_checks import check_written
from qconvert.checkpoint.quantization.packing import words_for
from qconvert.checkpoint.quantization.qweight.storage import Qweight, setting
from qconvert.checkpoint.read import Checkpoint
from qconvert.findings import Finding, Severity
from qconvert.formats.schemes import Scheme

BITS = 4
_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where in their word eight neighbouring rows lie
_OTHER_LAYOUTS = ("gemv", "gemv_fast", "marlin")


class Awq(Qweight):
    name, title, packing = "awq", "AWQ", "awq"
    config_file: str | None = "quant_config.json"

    def read_config_file(self, location: Location) -> dict[str, Any] | None:
        raw = super().read_config_file(location)
        return {"quant_method": self.name, **raw} if raw and "zero_point" in raw else None

    def parse(self, raw: Mapping[str, Any]) -> Quantization:
        if (bits := setting(raw, ("w_bit", "bits"), int)) != BITS:
            raise InvalidConfig(f"bits is {bits}, and servers load AWQ only in {BITS} bits")
        group = setting(raw, ("q_group_size", "group_size"), int)
        scheme = self.scheme(bits, group, not setting(raw, ("zero_point",), bool))
        kinds = ["Linear", *["ParallelLMHead"] * setting(raw, ("lm_head",), bool, False)]
        ignore = tuple(strings(raw, "modules_to_not_convert", []))
        return Quantization(self, tuple((x, scheme) for x in kinds), ignore, skips_plain=not ignore)

    def ignores(self, declared: Quantization, name: str, fused_name: str) -> bool:
        """An entry is any part of a name. A layer's experts have only one."""
        built = built_name(fused_name)
        names = (built,) if built != fused_name else (name, fused_name)
        return any(entry in known for entry in declared.ignore for known in names)

    def check_names(self, stored: Checkpoint) -> None:
        """No server looks at `version`, so only tensors in another layout stop one."""
        version = str(find_object(stored.config).get("version")).lower()
        name = next((x for x in stored.specs if x.endswith(".qweight")), None)
        if version not in _OTHER_LAYOUTS or name is None:
            return
        shape, scales = stored.specs[name].shape, stored.specs.get(f"{name[:-7]}scales")
        if scales and scales.shape[1:] != tuple(x * len(_NIBBLES) for x in shape[1:]):
            raise InvalidConfig(
                f"{name} is packed for the version {version}, and servers read only AWQ's gemm"
            )

    def codes_shape(self, rows: int, columns: int, bits: int) -> tuple[int, int]:
        return columns, words_for(rows, bits)

    def shape_of(self, stored: Checkpoint, module: str, bits: int) -> tuple[int, int]:
        columns, words = stored.specs[f"{module}.qweight"].shape
        return words * len(_NIBBLES), columns

    def unpack_codes(self, words: np.ndarray, bits: int) -> np.ndarray:
        by_row = np.ascontiguousarray(words.T)
        values = np.empty((len(by_row), len(_NIBBLES), len(words)), np.uint8)
        for row, nibble in enumerate(_NIBBLES):
            values[:, row] = (by_row >> BITS * nibble) & 0xF
        return values.reshape(-1, len(words))

    def unpack_zero_points(self, words: np.ndarray, bits: int) -> np.ndarray:
        return self.unpack_codes(words, bits)

    def check_values(self, stored: Checkpoint, module: str, scheme: Scheme) -> Iterator[Finding]:
        name = f"{module}.qzeros"
        if unwritten := list(check_written(stored, name, f"{module}.qweight")):
            yield from unwritten
        elif scheme.weights.symmetric and (self.zero_points(stored, module, scheme) != 8).any():
            message = (
                f"the config says that there are no zero points, but {name} holds some; "
                "the kernels of experts and of CPUs leave them out"
            )
            severity: Severity = "error" if built_name(module) != module else "warning"
            fix = "set zero_point to true in quantization_config"
            yield rules.finding("zero-point-implausible", name, message, fix, severity=severity)
