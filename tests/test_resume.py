"""No run is lost: kills, Ctrl-C and full disks, and what must not be taken over."""

import errno
import json
import os
import random
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import pytest
import tiny
import torch
from marks import swept

import qconvert
from qconvert.checkpoint.digests import checksum
from qconvert.checkpoint.output import write
from qconvert.methods import calibrated, mixed, nearest
from qconvert.methods.refine import backward_pass, block_rounding
from qconvert.methods.refine import run as refining
from qconvert.runtime.model import Model
from scripts.check_kills import CASES, Command, contents, survive, unbroken

FAST = {"target": "sm120", "no_verify": True, **tiny.QUICK}


@pytest.fixture(autouse=True)
def _a_shard_for_each_block(monkeypatch):
    monkeypatch.setattr(write, "SHARD_BYTES", 1)


@pytest.fixture
def deep(model_of):
    return model_of(num_hidden_layers=4)


def counting(monkeypatch, module, name, fail_at=None, error=KeyboardInterrupt):
    """The list gains the arguments of each call."""
    calls, real = [], getattr(module, name)

    def counted(*args, **kwargs):
        calls.append(args)
        if len(calls) == fail_at:
            raise error
        return real(*args, **kwargs)

    monkeypatch.setattr(module, name, counted)
    return calls


def interrupt(model, output, module=nearest, name="_round_compiled", at=13, **options):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "cpu_count", lambda: 1)
        counting(patch, module, name, at)
        qconvert.quantize(model, output=output, **FAST | options)
    assert not output.exists()


@pytest.mark.parametrize("case", swept(["nvfp4, nearest", "nvfp4, refine"], "nvfp4, refine"))
def test_kills_at_random_moments_change_no_byte(deep, tmp_path, case):
    command = Command(deep, tmp_path / "out", CASES[case][1])
    expected, seconds = unbroken(command)
    dice, stops = random.Random(0), 0
    while stops < 3:
        stops += survive(command, expected, seconds, dice)
        assert contents(command.output) == expected
        shutil.rmtree(command.output)


def fail_at_step(step, folder, how):
    """Just before the process's `step`th change to the names or files under `folder`."""
    steps = count(1)

    def hook(event, arguments):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        is_change = event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "shutil.rmtree")
        if (is_write or is_change) and str(arguments[0]).startswith(folder) and next(steps) == step:
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, "No space left on device")

    sys.addaudithook(hook)


def overwriting(step, folder, how):
    write.SHARD_BYTES = 200_000
    if step:
        fail_at_step(step, folder, how)


@pytest.mark.parametrize(("how", "stride"), swept([("kill", 2), ("full disk", 5)], "full disk"))
def test_a_stop_at_any_step_leaves_the_old_output_or_the_new(
    model_of, checkpoint_of, tmp_path, how, stride
):
    output, old = tmp_path / "out", checkpoint_of("nvfp4")
    command = Command(model_of(), output, {"kv_cache": "none", "overwrite": True})
    assert command.run(partial(overwriting, 0, "", how)) == 0
    expected, seen = contents(output), set()
    for step in count(1, stride):
        shutil.rmtree(output)
        shutil.copytree(old, output)
        status = command.run(partial(overwriting, step, str(output), how))
        if (status == 0 and how == "kill") or step > 140:
            break
        kept = output if output.exists() else tmp_path / "out.partial/replaced"
        assert contents(kept) in (contents(old), expected)
        seen.add(contents(kept) == expected)
        assert command.run(partial(overwriting, 0, "", how)) == 0
        assert contents(output) == expected and not (tmp_path / "out.partial").exists()
    assert seen == {False, True}


def test_finished_shards_and_scales_are_not_made_again(deep, tmp_path, monkeypatch):
    qconvert.quantize(deep, output=tmp_path / "whole", **FAST)
    interrupt(deep, tmp_path / "out")
    rounded = counting(monkeypatch, nearest, "_round_compiled")
    measured = counting(monkeypatch, calibrated, "measure")
    qconvert.quantize(deep, output=tmp_path / "out", **FAST)
    assert (len(rounded), len(measured)) == (4, 0)  # the last block's four matrices
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({"scheme": "nvfp4", "method": "refine"}, (backward_pass, "_folds")),
        ({"max_size": "800kB", "method": "refine"}, (backward_pass, "_folds")),
        ({"scheme": "nvfp4"}, (refining, "sensitivities")),
        *(
            pytest.param(options, (backward_pass, "_folds"), marks=pytest.mark.sweep)
            for options in (
                {"scheme": "w4a16-g32-asym", "method": "refine"},
                {"scheme": "int8-static-asym", "method": "refine"},
            )
        ),
    ],
)
def test_refine_goes_on_in_either_pass(deep, tmp_path, monkeypatch, options, step):
    whole = qconvert.quantize(deep, output=tmp_path / "whole", **FAST, **options)
    interrupt(deep, tmp_path / "out", *step, 3, **options)
    interrupt(deep, tmp_path / "out", block_rounding, "round_parts", 10, **options)
    studied = counting(monkeypatch, backward_pass, "backward")
    rounded = counting(monkeypatch, block_rounding, "round_parts")
    resumed = qconvert.quantize(deep, output=tmp_path / "out", **FAST, **options)
    assert not studied and 0 < len(rounded) <= 8
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert (resumed.findings, resumed.plan) == (whole.findings, whole.plan)


def test_the_pricing_of_int8_goes_on(deep, tmp_path, monkeypatch):
    whole = qconvert.quantize(deep, output=tmp_path / "whole", scheme="int8", **FAST)
    interrupt(deep, tmp_path / "out", mixed, "_losses", 10, scheme="int8")
    priced = counting(monkeypatch, mixed, "_losses")
    resumed = qconvert.quantize(deep, output=tmp_path / "out", scheme="int8", **FAST)
    assert len(priced) == 8 and resumed.plan == whole.plan
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.sweep
def test_experts_are_studied_alike_whatever_ran_before(family_of, tmp_path):
    """Autograd orders its work by a counter that each thread keeps, and a new run starts anew."""

    def anew(work, *args, **options):
        options |= {"scheme": "nvfp4", "method": "refine"}
        with ThreadPoolExecutor(1) as thread:
            thread.submit(work, family_of("qwen3_moe"), *args, **options).result()

    anew(qconvert.quantize, output=tmp_path / "whole", **FAST)
    anew(interrupt, tmp_path / "out", backward_pass, "_folds", 2)
    anew(qconvert.quantize, output=tmp_path / "out", **FAST)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_a_finished_shard_that_was_damaged_is_written_again(deep, tmp_path):
    qconvert.quantize(deep, output=tmp_path / "whole", **FAST)
    interrupt(deep, tmp_path / "out")
    shard = max(tmp_path.glob("out.partial/*/checkpoint/*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    qconvert.quantize(deep, output=tmp_path / "out", **FAST)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.parametrize("changed", ["model.safetensors", "--calibration", "--seq-len"])
def test_a_change_is_noticed(deep, tmp_path, capsys, changed):
    source, data = shutil.copytree(deep, tmp_path / "model"), tmp_path / "text.txt"
    data.write_text("one text " * 40)
    options = {"calibration": data}
    interrupt(source, tmp_path / "out", **options)
    if changed == "model.safetensors":  # with the size and date that it had
        file = source / "model.safetensors"
        before, content = file.stat(), bytearray(file.read_bytes())
        content[len(content) // 8 * 2] ^= 0x20
        file.write_bytes(content)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    elif changed == "--calibration":
        data.write_text("another! " * 40)
    else:
        options["seq_len"] = 32
    qconvert.quantize(source, output=tmp_path / "out", **FAST | options)
    assert f"had another {changed}\n" in capsys.readouterr().err
    qconvert.quantize(source, output=tmp_path / "whole", **FAST | options)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert not (tmp_path / "out.partial").exists()


def test_a_slip_in_an_option_does_not_cost_the_earlier_work(deep, tmp_path, monkeypatch):
    interrupt(deep, tmp_path / "out")
    interrupt(deep, tmp_path / "out", at=1, seq_len=32)
    rounded = counting(monkeypatch, nearest, "_round_compiled")
    qconvert.quantize(deep, output=tmp_path / "out", **FAST)
    assert len(rounded) == 4


def test_a_copy_of_the_source_goes_on_whatever_lies_beside_it(deep, tmp_path, monkeypatch):
    source = shutil.copytree(deep, tmp_path / "model")
    interrupt(source, tmp_path / "out")
    shutil.rmtree(source)
    shutil.copytree(deep, source, copy_function=shutil.copyfile)
    (source / "README.md").write_text("New words.")
    rounded = counting(monkeypatch, nearest, "_round_compiled")
    report = qconvert.quantize(source, output=tmp_path / "out", **FAST)
    assert len(rounded) == 4 and not report.findings


def test_going_on_after_an_upgrade_is_said(deep, tmp_path, monkeypatch):
    interrupt(deep, tmp_path / "out")
    monkeypatch.setattr(calibrated, "versions", lambda: {"qconvert": "9.0"})
    (note,) = qconvert.quantize(deep, output=tmp_path / "out", **FAST).findings
    assert note.code == "resumed-otherwise" and "the rest with qconvert 9.0" in note.message


def test_samples_that_an_earlier_run_left_out_are_still_reported(deep, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("qconvert.methods.calibrate.ONE_WAVE_SAMPLES", 2)
        interrupt(deep, tmp_path / "out", block_rounding, "round_parts", 10, scheme="nvfp4")
    report = qconvert.quantize(deep, output=tmp_path / "out", scheme="nvfp4", **FAST)
    assert "used 2 of the 4" in tiny.by_code(report)["calibration-cut"].message


def test_a_repair_leaves_unfinished_work_alone(deep, checkpoint_of, tmp_path):
    interrupt(deep, tmp_path / "out")
    qconvert.repair(checkpoint_of(), target="sm120", output=tmp_path / "out", no_verify=True)
    assert list(tmp_path.glob("out.partial/*/checkpoint/*.safetensors"))


@pytest.mark.parametrize("kv_cache", ["fp8", "none"])
@pytest.mark.parametrize("file", ["tokenizer_config.json", "run.log"])
def test_only_a_change_of_the_model_stops_the_run(deep, tmp_path, monkeypatch, file, kv_cache):
    source, real = shutil.copytree(deep, tmp_path / "model"), nearest._copy
    (source / "run.log").touch()

    def appending(*args):
        with (source / file).open("a") as opened:
            opened.write(" ")
        real(*args)

    monkeypatch.setattr(nearest, "_copy", appending)
    run = partial(qconvert.quantize, source, output=tmp_path / "out", kv_cache=kv_cache, **FAST)
    if file == "run.log":
        assert run().verdict == "pass"
        return
    with pytest.raises(qconvert.QconvertError, match=f"{file} of .* changed while"):
        run()
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("error", [KeyboardInterrupt, qconvert.QconvertError("full", "wait")])
def test_a_stopped_verification_is_taken_up_without_overwrite(deep, tmp_path, monkeypatch, error):
    options = FAST | {"no_verify": False, "output": tmp_path / "out"}
    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, qconvert.QconvertError)):
        counting(patch, sys.modules["qconvert.commands.verify_output"], "verify", 1, error)
        qconvert.quantize(deep, **options)
    with pytest.raises(qconvert.QconvertError, match="already holds"):
        qconvert.quantize(deep, **options | {"seq_len": 32})
    rounded = counting(monkeypatch, nearest, "_round_compiled")
    assert qconvert.quantize(deep, **options).metrics["kl_mean"] > 0 and not rounded
    with pytest.raises(qconvert.QconvertError, match="already holds"):
        qconvert.quantize(deep, **options)


def test_no_unfinished_folder_is_taken_for_a_checkpoint(deep, tmp_path):
    from transformers import AutoModelForCausalLM

    interrupt(deep, tmp_path / "out")
    assert not list(tmp_path.rglob("config.json"))
    for folder in (tmp_path / "out.partial", *tmp_path.glob("out.partial/*/checkpoint")):
        with pytest.raises(qconvert.QconvertError, match=r"no config\.json"):
            qconvert.verify(folder)
        with pytest.raises((OSError, ValueError)):
            AutoModelForCausalLM.from_pretrained(folder)


def test_work_of_a_later_format_is_left_alone(deep, tmp_path):
    interrupt(deep, tmp_path / "out")
    (file,) = tmp_path.glob("out.partial/*/work.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 2}))
    before = tiny.snapshot(tmp_path)
    with pytest.raises(qconvert.QconvertError, match="later qconvert"):
        qconvert.quantize(deep, output=tmp_path / "out", **FAST)
    assert tiny.snapshot(tmp_path) == before


def test_the_record_has_each_shards_checksum_and_verify_notices_one_bit(deep, tmp_path):
    output = tmp_path / "out"
    qconvert.quantize(deep, output=output, **FAST)
    shards = {x.name: checksum(x) for x in output.glob("*.safetensors")}
    assert json.loads((output / "qconvert.json").read_text())["checksums"] == shards
    config = tiny.read_config(output) | {"comment": "edited"}
    (output / "config.json").write_text(json.dumps(config))
    assert qconvert.verify(output, **tiny.QUICK).verdict == "pass"
    shard = output / sorted(shards)[3]
    content = bytearray(shard.read_bytes())
    content[-1] ^= 1
    shard.write_bytes(content)
    errors = [x for x in qconvert.verify(output, **tiny.QUICK).findings if x.severity == "error"]
    assert [(x.code, x.where) for x in errors] == [("checksum-mismatch", shard.name)]
    mended = qconvert.repair(output, target="sm120", output=tmp_path / "mended", no_verify=True)
    assert tiny.by_code(mended)["checksum-mismatch"].severity == "error"


@pytest.mark.parametrize("verb", ["quantize", "verify"])
def test_a_full_gpu_gets_smaller_batches_and_then_advice(
    deep, checkpoint_of, tmp_path, monkeypatch, verb
):
    """The error is simulated: a batch above `fits` raises what torch would."""
    checkpoint, real, rooms = checkpoint_of(), Model.waves, []

    def run(fits, output):
        def waves(model, *args):
            rooms.append(model.room)
            if model.room == 1:
                raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")
            if model.room > fits:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
            return real(model, *args)

        monkeypatch.setattr(Model, "waves", waves)
        if verb == "verify":
            return qconvert.verify(checkpoint, **tiny.QUICK)
        return qconvert.quantize(deep, output=tmp_path / output, **FAST)

    assert run(1 / 16, "small").verdict == "pass"
    assert list(dict.fromkeys(rooms)) == [1, 1 / 4, 1 / 16]
    with pytest.raises(qconvert.QconvertError, match=r"smallest batch.*--device cpu"):
        run(0, "never")
