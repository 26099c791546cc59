"""GPTQ, as AutoGPTQ, GPTQModel and Optimum write it, read as vLLM reads it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qconvert import rules
from qconvert.checkpoint.json_files import loosely, typed
from qconvert.checkpoint.location import Location
from qconvert.checkpoint.quantization.base import built_name
from qconvert.checkpoint.quantization.config import find_object
from qconvert.checkpoint.quantization.declared import InvalidConfig, Quantization, UnknownFormat
from qconvert.checkpoint.quantization.packed_checks import (
    check_group_index,
    check_written,
    read_group_index,
)
from qconvert.checkpoint.quantization.packing import words_for
from qconvert.checkpoint.quantization.qweight.storage import (
    Qweight,
    setting,
    unpack_rows,
    with_zero_points,
    words_of,
)
from qconvert.checkpoint.read import Checkpoint
from qconvert.findings import Finding
from qconvert.formats.lazy_torch import Tensor
from qconvert.formats.schemes import Scheme, TensorSpec
from qconvert.formats.weight import decode

BITS = (2, 3, 4, 8)
_INDEX_TYPES = ("I32", "I64")
_WORD_BITS = 32
_CLASSES = ("Linear", "ParallelLMHead")


@dataclass(frozen=True)
class GptqQuantization(Quantization):
    """`overrides` are the rules of `dynamic`, of which the first that matches counts. vLLM tries
    them on a fused matrix's own name, and only a server that `matches_parts` on its parts' too.

    After its classes, `targets` has the entries of `modules_in_block_to_quantize`, which are parts
    of names. If there are any, no other dense layer is quantized.
    """

    overrides: tuple[tuple[str, Scheme | None], ...] = ()
    matches_parts: bool = False

    def scheme_of(self, name: str, fused_name: str, server_class: str) -> Scheme | None:
        usual, built = dict(self.targets[:2]).get(server_class), built_name(fused_name)
        is_expert = built != fused_name
        listed = [entry for entry, _ in self.targets if entry not in _CLASSES]
        if usual is None or not (is_expert or not listed or any(x in name for x in listed)):
            return None
        names = (built, name) if self.matches_parts and not is_expert else (built,)
        for pattern, scheme in self.overrides:
            if any(self.matcher.matches(f"re:{pattern}", x) for x in names):
                return scheme
        return usual

    def unlisted(self) -> "GptqQuantization":
        """As a release sees it that does not read that list."""
        return replace(self, targets=tuple(x for x in self.targets if x[0] in _CLASSES))

    @property
    def schemes(self) -> list[Scheme]:
        return [*super().schemes, *(scheme for _, scheme in self.overrides if scheme)]


class Gptq(Qweight):
    """The original convention, which stores each zero point less 1."""

    name, title, packing = "gptq", "GPTQ", "gptq"
    config_file: str | None = "quantize_config.json"
    zero_point_offset = 1

    def claims(self, raw: Mapping[str, Any]) -> bool:
        is_v2 = raw.get("checkpoint_format") == "gptq_v2"
        return super().claims(raw) and is_v2 != bool(self.zero_point_offset)

    def read_config_file(self, location: Location) -> dict[str, Any] | None:
        """AutoAWQ once used the same name."""
        raw = super().read_config_file(location)
        return raw and {"quant_method": "awq" if "zero_point" in raw else "gptq", **raw}

    def parse(self, raw: Mapping[str, Any]) -> Quantization:
        form = "marlin" if raw.get("is_marlin_format") else raw.get("checkpoint_format")
        if form in ("marlin", "marlin_24", "bitblas"):
            raise UnknownFormat(f"its checkpoint_format is {form}")
        usual = self._scheme_in(raw)
        dynamic = typed(raw, "dynamic", dict, {})
        overrides = tuple(
            (key[2:], None)
            if key.startswith("-:")
            else (key.removeprefix("+:"), self._scheme_in({**raw, **typed(dynamic, key, dict)}))
            for key in dynamic
        )
        kinds = _CLASSES[: 1 + setting(raw, ("lm_head",), bool, False)]
        listed = tuple(_flattened(typed(raw, "modules_in_block_to_quantize", list, [])))
        targets = tuple((entry, usual) for entry in (*kinds, *listed))
        return GptqQuantization(self, targets, skips_plain=not listed, overrides=overrides)

    def _scheme_in(self, raw: Mapping[str, Any]) -> Scheme:
        """Without `sym`, the zero points are read."""
        if (bits := setting(raw, ("bits",), int)) not in BITS:
            raise InvalidConfig(f"bits is {bits}, and servers load GPTQ only in 2, 3, 4 or 8 bits")
        group, reordered = setting(raw, ("group_size",), int), setting(raw, ("desc_act",), bool)
        return self.scheme(bits, group, setting(raw, ("sym",), bool, False), reordered)

    def spare_suffixes(self, scheme: Scheme) -> tuple[str, ...]:
        return ("g_idx",)

    def tensors(self, scheme: Scheme, rows: int, columns: int) -> dict[str, TensorSpec]:
        index = {"g_idx": TensorSpec("I32", (columns,))} if scheme.weights.reordered else {}
        return super().tensors(scheme, rows, columns) | index

    def takes_type(self, suffix: str, found: str, wanted: str) -> bool:
        is_index = suffix == "g_idx" and found in _INDEX_TYPES
        return is_index or super().takes_type(suffix, found, wanted)

    def codes_shape(self, rows: int, columns: int, bits: int) -> tuple[int, int]:
        return words_for(columns, bits), rows

    def shape_of(self, stored: Checkpoint, module: str, bits: int) -> tuple[int, int]:
        words, rows = stored.specs[f"{module}.qweight"].shape
        return rows, words * _WORD_BITS // bits

    def unpack_codes(self, words: np.ndarray, bits: int) -> np.ndarray:
        return unpack_rows(words.T, bits)

    def unpack_zero_points(self, words: np.ndarray, bits: int) -> np.ndarray:
        return unpack_rows(words, bits).T

    def decode(self, view: Checkpoint, module: str, scheme: Scheme) -> Tensor:
        """A zero point of 0 was stored as -1. GPTQModel let that borrow from its neighbour."""
        weight, bits = self.load(view, module, scheme), scheme.weights.bits
        if scheme.weights.symmetric or not self.zero_point_offset:
            return decode(weight)
        found = self.zero_points(view, module, scheme) % (1 << bits)
        producer = loosely(find_object(view.config), "meta", dict).get("quantizer")
        if "gptqmodel" in str(producer) and _WORD_BITS % bits == 0:
            ones = np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
            found = self.unpack_zero_points(words_of(view, f"{module}.qzeros") + ones, bits)
        return decode(with_zero_points(weight, found[: weight.shape[0]], bits))

    def check_values(self, stored: Checkpoint, module: str, scheme: Scheme) -> Iterator[Finding]:
        if scheme.weights.symmetric:
            yield from self._check_midpoints(stored, module, scheme)
        else:
            yield from self._check_zero_points(stored, module, scheme)
        if (name := f"{module}.g_idx") in stored.specs:
            _, columns = self.shape_of(stored, module, scheme.weights.bits)
            yield from _check_index(stored, name, columns, scheme)

    def _check_midpoints(
        self, stored: Checkpoint, module: str, scheme: Scheme
    ) -> Iterator[Finding]:
        name, middle = f"{module}.qzeros", 1 << scheme.weights.bits - 1
        found = self.zero_points(stored, module, scheme)
        low, high = found.min(), found.max()
        if low != high:
            message = (
                f"the config says sym, but the zero points in {name} run from {low} to {high}; "
                f"Marlin takes {middle} for all, and the replies are garbage"
            )
            fix = "set sym to false if it was quantized so, or else download it again"
            yield rules.finding("zero-point-implausible", name, message, fix)
        elif low != middle:
            message = (
                f"as {self.title} reads {name}, each zero point is {low}, and sym means {middle}; "
                "Marlin passes over them, but kernels that read them give garbage"
            )
            fix = "serve it only on Marlin, or " + correction(self, int(low) - middle)
            yield rules.finding("zero-point-implausible", name, message, fix, severity="warning")

    def _check_zero_points(
        self, stored: Checkpoint, module: str, scheme: Scheme
    ) -> Iterator[Finding]:
        name, steps = f"{module}.qzeros", 1 << scheme.weights.bits
        yield from check_written(stored, name, f"{module}.qweight")
        if wrapped := np.count_nonzero(self.zero_points(stored, module, scheme) == steps):
            message = (
                f"{name} stores {wrapped} zero points of 0 as -1, which the kernel reads as "
                f"{steps}: those groups are {steps} steps off"
            )
            fix = "give it to `qconvert quantize` as the source, which reads them as 0"
            yield rules.finding("zero-point-implausible", name, message, fix, severity="warning")


class GptqV2(Gptq):
    """`checkpoint_format: gptq_v2`, which stores zero points as they are."""

    name, title, zero_point_offset = "gptq-v2", "GPTQ v2", 0


def correction(dialect: Qweight, excess: int) -> str:
    """For symmetric weights whose zero points are all read as too large by `excess`."""
    meant = {0: "gptq_v2", 1: "gptq"}.get(dialect.zero_point_offset - excess)
    return f"set checkpoint_format to {meant}" if meant else "quantize the original model again"


def _check_index(stored: Checkpoint, name: str, columns: int, scheme: Scheme) -> Iterator[Finding]:
    """Without desc_act it is optional, and a server takes the groups to be runs of columns."""
    spec, how = stored.specs[name], scheme.weights
    if spec.shape != (columns,):
        message = f"{name} has the shape {list(spec.shape)}, but its matrix has {columns} columns"
        yield rules.finding("tensor-shape", name, message)
    elif spec.dtype not in _INDEX_TYPES:
        yield rules.finding("tensor-dtype", name, f"{name} is {spec.dtype}, where GPTQ stores I32")
    elif how.group and (faults := list(check_group_index(stored, name, how.group))):
        yield from faults
    elif how.group and not how.reordered and (np.diff(read_group_index(stored, name)) < 0).any():
        message = (
            f"{name} reorders the columns, but desc_act is false, so a server passes over it and "
            "gives them other columns' scales"
        )
        yield rules.finding("group-index-invalid", name, message, "set desc_act to true")


def _flattened(entries: list[Any], depth: int = 2) -> Iterator[str]:
    for entry in entries:
        if isinstance(entry, list) and depth:
            yield from _flattened(entry, depth - 1)
        elif isinstance(entry, str):
            yield entry
        else:
            raise InvalidConfig("modules_in_block_to_quantize holds something other than names")
