"""A number format is one file and a row in three tables, and no other code knows its name."""

import ast
import re
from pathlib import Path

import pytest
import tiny
import torch

import qconvert
from qconvert.checkpoint.quantization.dialects import DIALECTS
from qconvert.formats.base import Arguments, Format
from qconvert.formats.schemes import FORMATS, SCHEMES, Scheme
from qconvert.formats.weight import encode
from qconvert.servers.base import Evidence, KernelRow, ServingKernel
from qconvert.servers.vllm.linear_kernels import DENSE_KERNELS

WEIGHTS = Arguments("int", 7, "group", 32)
INPUTS = Arguments("int", 7, "token", dynamic=True)
TOY = Scheme("toy", "int7", WEIGHTS, INPUTS)
DOWN = "model.layers.1.mlp.down_proj"


class Int7(Format):
    """No real format has these codes, nor an fp32 scale for each 32 of them."""

    name, code_dtype, largest_code, block = "int7", "I8", 63.0, (1, 32)
    column_multiple, gains_from_smoothing = 32, True

    def scheme_name(self, weights, inputs):
        return "toy" if (weights, inputs) == (WEIGHTS, INPUTS) else None

    def snap(self, x):
        return x.round_().clamp_(-63, 63)

    def to_codes(self, x):
        return self.snap(x).to(torch.int8)


@pytest.fixture(scope="module")
def _toy():
    rows = (KernelRow("sm120", ServingKernel("Toy", "int7"), Evidence("this test")),)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(FORMATS, "int7", Int7())
        patch.setitem(SCHEMES, "toy", TOY)
        patch.setitem(DENSE_KERNELS, "toy", rows)
        yield


@pytest.fixture(scope="module")
def made(_toy, model_of, tmp_path_factory):
    """The source, whose MLP is no whole number of groups, and each method's output and report."""
    source, folder = model_of(intermediate_size=301), tmp_path_factory.mktemp("toy")
    options = {"scheme": "toy", "target": "sm120", "kv_cache": "none", **tiny.QUICK}
    return source, {
        x: (folder / x, qconvert.quantize(source, method=x, output=folder / x, **options))
        for x in ("nearest", "refine")
    }


def test_it_is_planned_where_it_has_a_kernel(made):
    source, outputs = made
    report = qconvert.plan(source, scheme="toy", target="sm120", kv_cache="none")
    stored = tiny.read_tensors(outputs["nearest"][0])
    assert (report.verdict, report.schemes) == ("pass", ["toy"])
    assert report.plan["output_bytes"] == sum(x.nbytes for x in stored.values())
    assert qconvert.plan(source, scheme="toy", target="sm90").verdict == "fail"


@pytest.mark.parametrize("method", ["nearest", "refine"])
def test_it_is_written_in_its_own_codes_and_passes_on_the_plain_path(made, method):
    folder, report = made[1][method]
    stored = tiny.read_tensors(folder)
    assert (report.verdict, report.schemes) == ("pass", ["toy"])
    assert stored[f"{DOWN}.weight"].abs().max() == 63
    assert stored[f"{DOWN}.weight_scale"].shape == (128, 320 // 32)
    assert "in fp32 (int7), since no bundled kernel runs toy" in report.execution["kernels"]


def test_refine_loses_less_in_it(made):
    nearest, refined = (report.metrics["kl_mean"] for _, report in made[1].values())
    assert 0 < refined < nearest


@pytest.mark.parametrize(
    ("factor", "code"), [(2, "layer-damaged"), (torch.nan, "scale-not-finite")]
)
def test_its_damaged_scales_fail(made, tmp_path, factor, code):
    source, outputs = made
    damage = lambda tensors: tensors[f"{DOWN}.weight_scale"].mul_(factor)  # noqa: E731
    folder = tiny.foreign(tiny.altered(outputs["nearest"][0], tmp_path / "bad", damage))
    report = qconvert.verify(folder, reference=source, target="sm120", **tiny.QUICK)
    assert report.verdict == "fail" and DOWN in tiny.by_code(report)[code].message


def test_an_unknown_format_gets_no_codes():
    with pytest.raises(KeyError, match="int3"):
        encode(Scheme("other", "int3", WEIGHTS, None), torch.ones(1, 32))


# The servers' tables are keyed by these names, and Turing's one kernel is compiled for each format.
OWNERS = ("formats/", "checkpoint/quantization/", "kernels/gpu/turing.py")
OWNERS += ("servers/vllm/", "servers/sglang/", "servers/qweight/")
SUBJECT = re.compile(r"storage|gemm|dialect|family|scheme|format\b", re.IGNORECASE)
NAMES = {*FORMATS, *SCHEMES, *DIALECTS}


def name_comparisons(source):
    for node in ast.walk(ast.parse(source)):
        method = getattr(getattr(node, "func", None), "attr", "")
        if isinstance(node, ast.Compare | ast.Match) or method in ("startswith", "endswith"):
            texts = [str(x.value) for x in ast.walk(node) if isinstance(x, ast.Constant)]
            is_named = any(x in NAMES or x.endswith(("weight-only", "fnuz")) for x in texts)
            if is_named and SUBJECT.search(ast.unparse(node)):
                yield ast.unparse(node)


def test_only_their_owners_compare_the_names_of_formats_and_dialects():
    slips = ["x.storage == 'nvfp4'", "'int8' in schemes", "gemm.endswith('weight-only')"]
    assert [*name_comparisons("\n".join([*slips, "kv_cache == 'fp8'"]))] == slips
    root = Path(qconvert.__file__).parent
    files = {x.relative_to(root).as_posix(): x for x in root.rglob("*.py")}
    others = {name: x.read_text() for name, x in files.items() if not name.startswith(OWNERS)}
    assert [(name, x) for name, text in others.items() for x in name_comparisons(text)] == []
