"""The table of dialects, and what is asked of whichever one a config or a scheme is in."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from qconvert.checkpoint.json_files import Malformed
from qconvert.checkpoint.quantization.base import BitsOf, Dialect
from qconvert.checkpoint.quantization.compressed_tensors import COMPRESSED_TENSORS
from qconvert.checkpoint.quantization.config import find
from qconvert.checkpoint.quantization.declared import InvalidConfig, Quantization, UnknownFormat
from qconvert.checkpoint.quantization.gpt_oss import GPT_OSS
from qconvert.checkpoint.quantization.modelopt import ModelOpt
from qconvert.checkpoint.quantization.native_fp8 import NativeFp8
from qconvert.checkpoint.quantization.qweight.auto_round import AutoRound, AutoRoundAwq
from qconvert.checkpoint.quantization.qweight.awq import Awq
from qconvert.checkpoint.quantization.qweight.gptq import Gptq, GptqV2
from qconvert.checkpoint.read import Checkpoint
from qconvert.formats.schemes import Scheme, TensorSpec

# The first that claims a config reads it.
DIALECTS: dict[str, Dialect] = {
    x.name: x for x in (ModelOpt(), NativeFp8(), GPT_OSS, COMPRESSED_TENSORS)
}
DIALECTS |= {x.name: x for x in (Awq(), Gptq(), GptqV2(), AutoRound(), AutoRoundAwq())}

# Of every tensor that some dialect stores for a matrix, but for `weight` and `bias`.
QUANTIZED_SUFFIXES = tuple(dict.fromkeys(x for one in DIALECTS.values() for x in one.all_suffixes))


def dialect_of(scheme: Scheme) -> Dialect:
    return DIALECTS[scheme.dialect]


def tensors_of(scheme: Scheme, rows: int, columns: int) -> dict[str, TensorSpec]:
    return dialect_of(scheme).tensors(scheme, rows, columns)


@cache
def suffixes_of(scheme: Scheme) -> tuple[str, ...]:
    return tuple(tensors_of(scheme, 0, 0))


def read_declared(stored: Checkpoint) -> Quantization:
    """As in vLLM, a tool's own file counts only if config.json says nothing."""
    in_files = (x.read_config_file(stored.location) for x in DIALECTS.values())
    declared = parse_raw(find(stored.config) or next(filter(None, in_files), None))
    return declared.dialect.completed(declared, stored)


def parse(config: Mapping[str, Any]) -> Quantization:
    """Takes a model's config. Raises InvalidConfig or UnknownFormat."""
    return parse_raw(find(config))


def parse_raw(raw: object) -> Quantization:
    """Takes what `find` gives, or the content of a tool's own file."""
    if not raw:
        return Quantization(COMPRESSED_TENSORS)
    if not isinstance(raw, dict):
        raise InvalidConfig("it is not a JSON object")
    dialect = next((x for x in DIALECTS.values() if x.claims(raw)), None)
    if dialect is None:
        raise UnknownFormat(f"its quant_method is {raw.get('quant_method')!r:.60}")
    try:
        return dialect.parse(raw)
    except Malformed as error:
        raise InvalidConfig(str(error)) from error


def common_view(stored: Checkpoint, dialect: Dialect, bits_of: BitsOf) -> Checkpoint:
    """Packed codes of any dialect, under names and shapes that tell the size of their matrix.

    In the view, `weight` has one value for each column, and `weight_packed` two in each byte.
    Scales keep their names. compressed-tensors' words are known under a wrong config too.
    """
    added, removed = {}, []
    for reader in dict.fromkeys([dialect, COMPRESSED_TENSORS]):
        for name, spec in stored.specs.items():
            shown = len(spec.shape) == 2 and spec.size and reader.in_view(stored, name, bits_of)
            if shown and (shown[0] == name or shown[0] not in stored.specs):
                added[shown[0]] = shown[1]
                removed.append(name)
    return stored.with_tensors(added, removed) if added else stored
