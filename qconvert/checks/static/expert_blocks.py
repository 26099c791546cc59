"""gpt-oss's stacks of MXFP4 experts against its config, before they are cut into experts."""

from collections.abc import Iterator

from qconvert import rules
from qconvert.checkpoint.quantization.config import find_object
from qconvert.checkpoint.quantization.gpt_oss import BLOCK_BYTES, GPT_OSS, MODEL_TYPE, STACKS
from qconvert.checkpoint.quantization.quantized_source import holds_codes
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.static.quantization_kind import check_declaration
from qconvert.findings import QUANTIZE_AGAIN, Finding
from qconvert.formats.mx import MX_GROUP
from qconvert.formats.schemes import FLOAT_DTYPES
from qconvert.models.completeness import missing_tensor, wrong_shape
from qconvert.models.lookup import any_naming

_RESTORE = f"download it again, or {QUANTIZE_AGAIN}"


def check_blocks(stored: Checkpoint) -> Iterator[Finding]:
    """Each is an error. Servers copy a stack into a larger, zeroed one, so few would stop them."""
    if stored.config.get("model_type") != MODEL_TYPE:
        return
    if not GPT_OSS.claims(find_object(stored.config)):
        if name := next((x for x in stored.specs if x.endswith("_proj_blocks")), None):
            message = f"config.json does not declare mxfp4, but the file holds {name}"
            fix = 'restore its quantization_config, with "quant_method": "mxfp4"'
            yield rules.finding("quantized-but-undeclared", name, message, fix)
    elif not holds_codes(stored):
        yield from check_declaration(stored)
    else:
        for module, form in any_naming(stored).blueprint.experts.items():
            shapes = (2 * form.width, form.hidden), (form.hidden, form.width)
            for stack, shape in zip(STACKS, shapes, strict=True):
                yield from _check_stack(stored, f"{module}.{stack}", form.number, *shape)


def _check_stack(
    stored: Checkpoint, stack: str, count: int, rows: int, columns: int
) -> Iterator[Finding]:
    if plain := stored.specs.get(stack):
        message = (
            f"{stack} is {plain.dtype}, but a server takes every layer's experts as MXFP4, "
            "whatever modules_to_not_convert says"
        )
        yield rules.finding("declared-but-unquantized", stack, message, _RESTORE)
        return
    if columns % MX_GROUP:
        message = f"{stack} has {columns} columns, which are no whole groups of {MX_GROUP}"
        yield rules.finding("shape-unsupported", stack, message, "correct config.json")
        return
    groups = count, rows, columns // MX_GROUP
    expected = {
        f"{stack}_blocks": (("U8",), (*groups, BLOCK_BYTES)),
        f"{stack}_scales": (("U8",), groups),
        f"{stack}_bias": (FLOAT_DTYPES, (count, rows)),
    }
    for name, (types, shape) in expected.items():
        found = stored.specs.get(name)
        if found is None and name.endswith("_scales"):
            message = f"{name} is missing; a server starts without a word, and these weights are 0"
            yield rules.finding("scale-missing", name, message, _RESTORE)
        elif found is None:
            yield missing_tensor(name, "the model cannot run without it")
        elif found.dtype not in types:
            message = f"{name} is {found.dtype}, where {GPT_OSS.scheme.name} stores {types[0]}"
            yield rules.finding("tensor-dtype", name, message, _RESTORE)
        elif found.shape != shape:
            yield wrong_shape(name, found.shape, shape)
