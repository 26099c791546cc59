"""Device discovery, with torch's view of the GPUs replaced."""

import subprocess
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from qconvert.commands.device import resolve_target
from qconvert.errors import QconvertError, explain, is_out_of_gpu_memory
from qconvert.kernels import devices, readiness
from qconvert.kernels.devices import device_name, device_target, machine_versions, parse_devices

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    monkeypatch.setattr(readiness, "_DEVICES", tmp_path)
    for name in readiness._HIDING:
        monkeypatch.delenv(name, raising=False)

    def install(gpus, hip=None, cuda="13.0", built="", **properties):
        found = SimpleNamespace(**properties)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
        monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.version, "cuda", None if hip else cuda)

    return install


@pytest.mark.parametrize(
    ("gpus", "text", "expected"),
    [
        (0, "auto", "cpu"),
        (2, "auto", "cuda:0"),
        (2, "CPU", "cpu"),
        (1, "cuda", "cuda:0"),
        (2, "cuda:1, cuda:0", "cuda:1 cuda:0"),
        (2, "cuda,cuda:0", "cuda:0"),
    ],
)
def test_devices_are_parsed(machine, gpus, text, expected):
    machine(gpus)
    assert [str(device) for device in parse_devices(text)] == expected.split()


@pytest.mark.parametrize(
    ("gpus", "text", "complaint"),
    [
        (0, "cuda", "no device cuda:0.*sees no GPU"),
        (2, "cuda:0,cuda:2", "no device cuda:2.*sees cuda:0, cuda:1"),
        (1, "cpu,cuda:0", "mixes"),
        *((1, text, "unknown device") for text in ("", "mps", "cuda:", "cuda:-1", "cuda:256")),
        (1, "auto,cuda", "unknown device"),
    ],
)
def test_bad_devices_are_refused(machine, gpus, text, complaint):
    machine(gpus)
    with pytest.raises(QconvertError, match=complaint):
        parse_devices(text)


def test_a_cpu_build_of_torch_is_named_as_the_cause(machine):
    machine(0, cuda=None)
    with pytest.raises(QconvertError, match="built for CPUs only"):
        parse_devices("cuda")


@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        ({"major": 12, "minor": 0}, "sm120"),
        ({"major": 8, "minor": 9}, "sm89"),
        ({"major": 7, "minor": 0}, None),
        # ROCm reports a capability too, and that of an MI250 is an H100's.
        ({"hip": "7.0", "major": 9, "minor": 0, "gcnArchName": "gfx90a:sramecc+:xnack-"}, "gfx90a"),
        ({"hip": "7.0", "major": 12, "minor": 0, "gcnArchName": "gfx1201"}, None),
    ],
)
def test_the_target_of_a_gpu(machine, properties, expected):
    machine(1, **properties)
    assert getattr(device_target(GPU), "name", None) == expected
    assert device_target(CPU).name == "cpu"


def test_the_name_of_a_cpu(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "_CPU_INFO", tmp_path / "cpuinfo")
    assert device_name(CPU) == "CPU"
    (tmp_path / "cpuinfo").write_text("model\t\t: 1\nmodel name\t: Some Chip 9\nstepping\t: 1\n")
    assert device_name(CPU) == "Some Chip 9"


def test_versions_on_nvidia(machine, monkeypatch):
    machine(2)
    reply = SimpleNamespace(stdout="580.1\n580.1\n")
    monkeypatch.setattr(subprocess, "run", lambda *args, **options: reply)
    versions = machine_versions(GPU)
    assert (versions["cuda"], versions["driver"]) == ("13.0", "580.1")
    assert not {"cuda", "driver"} & machine_versions(CPU).keys()


def test_a_missing_driver_tool_is_no_error(machine, monkeypatch, tmp_path):
    machine(1)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "driver" not in machine_versions(GPU)


def test_versions_on_rocm(machine, monkeypatch, tmp_path):
    def version(name):
        if name != "triton-rocm":
            raise metadata.PackageNotFoundError(name)
        return "3.6.0"

    machine(1, hip="7.0")
    (tmp_path / "version").write_text("6.14\n")
    monkeypatch.setattr(devices, "_AMD_DRIVER_VERSION", tmp_path / "version")
    monkeypatch.setattr(metadata, "version", version)
    expected = {"torch": torch.__version__, "triton": "3.6.0", "hip": "7.0", "driver": "6.14"}
    assert machine_versions(GPU) == expected


@pytest.mark.parametrize(
    ("file", "cuda", "complaint"),
    [
        ("nvidia0", "13.0", "NVIDIA GPU.*too old.*a driver for CUDA 13.0"),
        ("nvidia3", None, "NVIDIA GPU.*built for CPUs only.*for CUDA"),
        ("kfd", "13.0", "AMD GPU.*built for CUDA.*for ROCm"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_not_taken_for_a_cpu(
    machine, monkeypatch, tmp_path, capsys, file, cuda, complaint
):
    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    machine(0, cuda=cuda)
    monkeypatch.setattr(torch.cuda, "init", refuse)
    assert resolve_target("auto", "auto").name == "cpu"
    (tmp_path / file).touch()
    with pytest.raises(QconvertError, match=complaint):
        resolve_target("auto", "auto")
    with pytest.raises(QconvertError, match=complaint):
        parse_devices("cuda")
    assert parse_devices("auto") == [CPU] and capsys.readouterr().err.count("on the CPU") == 1
    assert resolve_target("auto", "cpu").name == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert resolve_target("auto", "auto").name == "cpu"


@pytest.mark.parametrize(
    ("text", "is_memory"),
    [
        ("Triton Error [CUDA]: out of memory", True),
        ("Triton Error [HIP]:  Code: 2, Messsage: out of memory", True),
        ("CUDA error: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED", True),
        ("Triton Error [CUDA]: invalid argument", False),
    ],
)
def test_each_librarys_word_for_a_full_gpu(text, is_memory):
    assert is_out_of_gpu_memory(RuntimeError(text)) == is_memory


@pytest.mark.parametrize(
    ("built", "card", "runs"),
    [
        ("sm_75 sm_80 sm_86 sm_90 sm_120", (8, 9), True),
        ("sm_75 sm_80 sm_86 sm_90 sm_120", (7, 0), False),
        ("sm_80 sm_90a", (12, 0), False),
        ("sm_80 sm_90 compute_90", (12, 0), True),
    ],
)
def test_a_gpu_for_which_torch_has_no_code(machine, built, card, runs):
    machine(1, built=built, major=card[0], minor=card[1])
    assert parse_devices("auto") == [GPU if runs else CPU]
    for text in () if runs else ("auto", "cuda"):
        with pytest.raises(QconvertError, match=f"it is sm{card[0]}{card[1]}, .*install torch"):
            resolve_target("auto", text)


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "exclusive mode"),
        ("CUDA error: no kernel image is available for execution on the device", "install a"),
        ("HIP error: invalid device function", "install a"),
    ],
)
def test_a_gpu_that_refuses_is_no_fault_of_ours(text, remedy):
    assert remedy in explain(RuntimeError(text)).hint
