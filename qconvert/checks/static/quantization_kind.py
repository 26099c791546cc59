"""The kind of checkpoint that the config declares, against the kind that the tensors are.

It goes by names and types alone, so it also serves formats that qconvert cannot run.
"""

from collections.abc import Iterator

from qconvert import rules
from qconvert.checkpoint.json_files import loosely
from qconvert.checkpoint.quantization import config
from qconvert.checkpoint.quantization.quantized_source import (
    declared_method,
    holds_codes,
    is_uncompressed,
)
from qconvert.checkpoint.read import Checkpoint
from qconvert.findings import Finding

# By method: a loader of it needs tensors with one of these in their names.
_MARKS = {
    "bitsandbytes": (".absmax", ".SCB"),
    "gptq": (".qweight",),
    "awq": (".qweight",),
    "auto-round": (".qweight", "_scale"),
    "mxfp4": ("_scales", "_scale"),
    "fbgemm-fp8": ("_scale",),
}
_CONFIG_FILES = ("quantize_config.json", "quant_config.json")  # where GPTQ and AWQ once put theirs
_ONLY_OF_CODES = (".qweight", ".weight.absmax")


def check_declaration(checkpoint: Checkpoint) -> Iterator[Finding]:
    """For a config that could not be compared with the tensors module by module."""
    method, names = declared_method(checkpoint.config), checkpoint.specs
    if not names:
        return
    if method is None:
        code = next((name for name in names if name.endswith(_ONLY_OF_CODES)), None)
        if code and not set(_CONFIG_FILES) & set(checkpoint.location.files):
            message = f"config.json declares no quantization, but the file holds {code}"
            fix = "restore the quantization_config that it was saved with"
            yield rules.finding("quantized-but-undeclared", code, message, fix)
    elif not holds_codes(checkpoint) and _promises_codes(checkpoint, method):
        yield _only_floats(checkpoint, method)
    elif (marks := _MARKS.get(method)) and not any(x in name for name in names for x in marks):
        message = f"config.json declares {method}, but no tensor is its {marks[0].lstrip('.')}"
        fix = "restore the quantization_config that these tensors were saved with"
        yield rules.finding("config-invalid", "quantization_config", message, fix)


def _promises_codes(checkpoint: Checkpoint, method: str) -> bool:
    """compressed-tensors may describe only a cache, or sparsity."""
    if method != "compressed-tensors":
        return method in (*_MARKS, "fp8")
    groups = loosely(config.find(checkpoint.config), "config_groups", dict)
    return any(loosely(groups, name, dict).get("weights") for name in groups)


def _only_floats(checkpoint: Checkpoint, method: str) -> Finding:
    message = f"config.json declares {method}, but every weight is still a 16-bit or 32-bit float"
    fix = "remove quantization_config from config.json"
    if is_uncompressed(checkpoint.config):
        message += ": it was saved without being compressed"
        fix = "save it again with save_compressed=True"
    fix += ", or give it to `qconvert quantize` as the source"
    return rules.finding("declared-but-unquantized", "quantization_config", message, fix)
