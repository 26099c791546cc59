"""torch's settings while qconvert runs a model, and the caller's afterwards."""

import threading
from operator import attrgetter

import pytest
import torch
from tiny import QUICK, read_config

import qconvert
from qconvert.models.derive.run import derive
from qconvert.numerics import pinned_numerics

B = torch.backends
PINNED = {
    "cuda.cudnn_sdp_enabled": False,
    "cuda.flash_sdp_enabled": True,
    "cuda.math_sdp_enabled": True,
    "cuda.fp16_bf16_reduction_math_sdp_allowed": False,
    "cuda.matmul.allow_tf32": False,
    "cuda.matmul.fp32_precision": "ieee",
    "cuda.matmul.allow_bf16_reduced_precision_reduction": False,
    "cuda.matmul.allow_fp16_reduced_precision_reduction": False,
    "cuda.matmul.allow_fp16_accumulation": False,
    "mkldnn.matmul.fp32_precision": "ieee",
    "cudnn.allow_tf32": False,
    "cudnn.benchmark": False,
    "cudnn.deterministic": True,
}
OTHERS = ["fp32_precision", "cudnn.fp32_precision", "cudnn.conv.fp32_precision"]
CALLERS = {
    "defaults": lambda: None,
    "old switches": lambda: torch.set_float32_matmul_precision("medium"),
    "new switch": lambda: setattr(B.cuda.matmul, "fp32_precision", "tf32"),
    "new switch for all": lambda: setattr(B, "fp32_precision", "tf32"),
    "new switch for convolutions": lambda: setattr(B.cudnn.conv, "fp32_precision", "ieee"),
    "no TF32 in cuDNN": lambda: setattr(B.cudnn, "allow_tf32", False),
    "no flash attention": lambda: B.cuda.enable_flash_sdp(False),
    "fp16 sums": lambda: setattr(B.cuda.matmul, "allow_fp16_accumulation", True),
}


def settings(names=PINNED):
    def read(name):
        try:
            value = attrgetter(name)(B)
            return value() if callable(value) else value
        except RuntimeError:
            return "the old and the new switch disagree"

    return {name: read(name) for name in names}


@pytest.fixture(autouse=True)
def _defaults_afterwards():
    yield
    torch.set_default_dtype(torch.float32)
    torch.set_float32_matmul_precision("highest")
    B.fp32_precision = B.cuda.matmul.fp32_precision = B.mkldnn.matmul.fp32_precision = "none"
    B.cudnn.allow_tf32, B.cuda.matmul.allow_fp16_accumulation = True, False
    B.cuda.enable_flash_sdp(True)


@pytest.mark.parametrize("caller", CALLERS)
def test_a_callers_settings_do_not_count_and_come_back(caller):
    CALLERS[caller]()
    before = settings([*PINNED, *OTHERS])
    with pytest.raises(KeyError), pinned_numerics():
        assert settings() == PINNED and B.cudnn.conv.fp32_precision != "tf32"
        raise KeyError
    assert settings([*PINNED, *OTHERS]) == before


def test_a_switch_that_followed_its_parent_still_does():
    B.fp32_precision = "tf32"
    with pinned_numerics():
        pass
    B.fp32_precision = "ieee"
    assert B.cuda.matmul.fp32_precision == "ieee"


def test_a_run_that_ends_does_not_unpin_another():
    before, started, may_end = settings(), threading.Event(), threading.Event()

    def first():
        with pinned_numerics():
            started.set()
            may_end.wait()

    (thread := threading.Thread(target=first)).start()
    started.wait()
    with pinned_numerics():
        may_end.set()
        thread.join()
        assert settings() == PINNED
    assert settings() == before


@pytest.mark.parametrize("method", ["refine", "gptq"])
def test_every_attention_of_a_run_is_pinned(method, family_of, model_of, tmp_path, monkeypatch):
    source = family_of("qwen3_moe") if method == "refine" else model_of()
    seen, real = [], torch.nn.functional.scaled_dot_product_attention

    def attend(*args, **options):
        seen.append((threading.current_thread(), settings(), torch.is_autocast_enabled("cpu")))
        return real(*args, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    options = {"target": "sm90", "scheme": "int8", "no_verify": method != "refine", **QUICK}
    with torch.autocast("cpu"):
        qconvert.quantize(source, output=tmp_path / "out", method=method, **options)
    assert seen and all(x[1:] == (PINNED, False) for x in seen)
    assert len({x[0] for x in seen}) == 1  # each thread would cost a workspace of cuBLAS
    assert B.cuda.cudnn_sdp_enabled()


def test_a_models_layout_does_not_depend_on_the_caller(family_of):
    config = read_config(family_of("qwen3_moe"))
    expected = derive(config).to_json()
    torch.set_float32_matmul_precision("medium")
    torch.set_default_dtype(torch.bfloat16)
    with torch.autocast("cpu"), torch.inference_mode():
        assert derive(config).to_json() == expected
    assert torch.get_default_dtype() == torch.bfloat16


def test_torch_compiles_no_kernel_of_its_own():
    """Its Triton kernel for outer products needs a C compiler, and has no fallback."""
    native = getattr(B, "python_native", None)
    if not (native and native.triton.available):
        pytest.skip("this torch compiles none")
    with pinned_numerics():
        assert not native.triton.enabled
    assert native.triton.enabled
