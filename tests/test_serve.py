"""`--serve`, with a stand-in for the server's program."""

import json
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import scoring
import tiny
import torch
from fake_server import Fake, quantized_engine, serving
from test_drafts import DRAFTS, make_draft
from test_pooling import encoder, with_steps
from transformers import AutoModel

import qconvert
from qconvert import QconvertError, retries
from qconvert.checks.endpoint import api
from qconvert.checks.serve import failure, process
from qconvert.checks.serve.command_line import read_template
from qconvert.checks.serve.launcher import find_launcher
from qconvert.commands import publish, verify_forward

QUICK = {"samples": 2, "seq_len": 64}
PROGRAM = f"{sys.executable} -S {Path(__file__).with_name('stand_in_server.py')}"
NO_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
DAMAGED = "safetensors_rust.SafetensorError: Error while deserializing header: header too large"
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def engine(model_of, checkpoint_of):
    return quantized_engine(model_of(), checkpoint_of())


class Machine:
    """A PATH with no server on it, until a test installs the stand-in."""

    def __init__(self, folder, patch, stack, engine):
        self.folder, self._patch, self._stack, self._engine = folder, patch, stack, engine
        (folder / "bin").mkdir(parents=True)
        for tool in ("bash", "sh", "sleep", "cat"):
            (folder / "bin" / tool).symlink_to(shutil.which(tool))
        patch.setenv("PATH", str(folder / "bin"))

    def script(self, name, text):
        (self.folder / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (self.folder / "bin" / name).chmod(0o755)

    def install(self, name="vllm", fake=None, **how):
        self.script(name, f'exec {PROGRAM} "$@"')
        self.fake = Fake(**{"engine": self._engine, "style": name, "max_length": 96} | (fake or {}))
        how |= {"fake": self._stack.enter_context(serving(self.fake))}
        self._patch.setenv("STAND_IN", json.dumps(how | {"starts": str(self.folder / "starts")}))

    @property
    def starts(self):
        file = self.folder / "starts"
        return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []

    @property
    def left(self):
        return [pid for start in self.starts for pid in start["pids"] if psutil.pid_exists(pid)]


@pytest.fixture
def machine(tmp_path, monkeypatch, engine):
    monkeypatch.setattr(process, "STOP_SECONDS", 0.3)
    monkeypatch.setattr(retries, "sleep", lambda _: None)
    for variable in ("QCONVERT_API_KEY", "VLLM_API_KEY", process.TIMEOUT_VARIABLE):
        monkeypatch.delenv(variable, raising=False)
    with ExitStack() as stack:
        yield (made := Machine(tmp_path / "machine", monkeypatch, stack, engine))
    assert made.left == []


def test_a_sound_checkpoint_passes_and_the_server_is_gone_before_our_run(
    machine, checkpoint_of, monkeypatch
):
    machine.install(stubborn=True, lines=100_000)  # more than a pipe holds
    during, forward = [], verify_forward.verify_forward
    monkeypatch.setattr(
        verify_forward, "verify_forward", lambda *x: during.append(machine.left) or forward(*x)
    )
    report = qconvert.verify(checkpoint_of(), serve=True, dtype="bfloat16", tp=2, **QUICK)
    assert (report.verdict, report.server, during) == ("pass", "vllm==0.32.0", [[]])
    assert report.evidence == ["rules", "emulation", "real-server"]
    assert report.endpoint["compared"] and "checkpoint_reply" in report.endpoint["replies"][0]
    assert report.endpoint["metrics"]["gap"] < report.endpoint["metrics"]["gap_limit"]
    (start,) = machine.starts
    assert start["words"][:-1] == [
        *shlex.split(report.serve_command)[1:],
        "--host",
        "127.0.0.1",
        "--port",
    ]
    assert Path(report.endpoint["log"]).read_text().count("loading") == 100_000


def test_nothing_is_pushed_unless_the_server_passes_too(machine, model_of, tmp_path, monkeypatch):
    machine.install(fake={"fault": "nan"})
    monkeypatch.setattr("qconvert.commands.quantize.check_push", lambda *_: None)
    monkeypatch.setattr(publish, "publish", lambda *_: pytest.fail("it was pushed"))
    options = {"target": "sm120", "serve": True, "push_to": "me/model", **tiny.QUICK}
    report = qconvert.quantize(model_of(), output=tmp_path / "out", **options)
    assert (report.verdict, report.endpoint["files_verdict"]) == ("fail", "pass")
    assert "server-not-finite" in tiny.by_code(report)
    record = (tmp_path / "out/qconvert.json").read_text()
    assert json.loads(record)["verdict"] == "fail" and "127.0.0.1" not in record
    assert "real-server" in (tmp_path / "out/README.md").read_text()


def test_files_that_have_failed_are_still_put_to_the_server(machine, checkpoint_of, tmp_path):
    def spoil(tensors):
        tensors[f"{DOWN}.weight_scale"][0] = float("nan")

    folder = tiny.altered(checkpoint_of(), tmp_path / "broken", spoil)
    machine.install(fake={"fault": "nan"})
    report = qconvert.verify(folder, serve=True, static=True, **QUICK)
    assert (report.endpoint["files_verdict"], report.endpoint["verdict"]) == ("fail", "fail")
    assert report.evidence == ["rules", "real-server"]


def test_an_absent_server_is_told_before_any_work(machine, model_of, command):
    line = "quantize", model_of(), "--target", "h100", "-o", "out"
    for flags, words in (
        (["--serve"], "neither vllm nor sglang is on the PATH"),
        (["--server-command", "A=1 ./nowhere {port}"], "there is no program ./nowhere"),
    ):
        result = command(*line, *flags)
        assert result.status == 2 and words in result.err and not list(Path().glob("out*"))
    machine.install("vllm")
    assert "sglang is not on the PATH" in command(*line, "--serve", "--server", "sglang").err


def test_sglang_is_found_and_judged_by_its_own_rules(machine, checkpoint_of):
    machine.install("sglang")
    report = qconvert.verify(checkpoint_of(), serve=True, static=True, **QUICK)
    assert (report.server, report.endpoint["verdict"]) == ("sglang==1.0.1", "pass")
    assert machine.starts[0]["words"][:3] == ["serve", "--model-path", str(checkpoint_of())]


@pytest.mark.sweep
def test_it_starts_again_if_its_release_needs_other_flags(machine, checkpoint_of):
    machine.install(fake={"vllm_version": "0.16.0"})
    options = {"target": "h100", "server": "vllm==0.32", "static": True, **QUICK}
    report = qconvert.verify(checkpoint_of(), serve=True, **options)
    assert ["--kv-cache-dtype" in x["words"] for x in machine.starts] == [False, True]
    assert report.server == "vllm==0.16.0" and "server-other-release" in tiny.by_code(report)


def test_the_release_beside_the_program_is_expected(machine):
    machine.install()
    package = machine.folder / "lib/python3.12/site-packages/vllm-0.11.2.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: vllm\nVersion: 0.11.2\n")
    machine.script("docker", "")
    docker = "docker run -p {port}:8000 lmsysorg/sglang:v0.5.9-cu129 {checkpoint}"
    asked = [(None, None), (None, "vllm"), (None, "0.20"), ("vllm serve x", None), (docker, None)]
    found = [find_launcher(*x).release.version for x in asked]
    assert found == ["0.11.2", "0.11.2", "0.20.0", "0.11.2", "0.5.9"]


@pytest.mark.parametrize(
    ("how", "verdict", "subject", "words"),
    [
        ({"dies": "at once", "log": DAMAGED}, "fail", "checkpoint", "exited with status 1"),
        ({"dies": "at once", "log": NO_MEMORY, "stubborn": True}, "incomplete", "machine", ""),
        ({"dies": "on a probe", "log": NO_MEMORY}, "incomplete", "machine", "during the probes"),
        ({"dies": "at once", "status": "killed"}, "incomplete", "machine", "signal 9"),
        ({"dies": "at once", "log": "no luck", "status": 0}, "incomplete", "server", "no luck"),
        (
            {"dies": "at once", "log": "ValueError: FP8 is unsupported"},
            "incomplete",
            "server",
            "FP8",
        ),
    ],
)
def test_a_death_is_laid_at_the_right_door(machine, checkpoint_of, how, verdict, subject, words):
    machine.install(**how)
    report = qconvert.verify(checkpoint_of(), serve=True, static=True, **QUICK)
    finding = next(x for x in report.findings if x.message.startswith("the server "))
    assert (report.verdict, finding.subject) == (verdict, subject) and words in finding.message
    assert (finding.code == "server-died") == (verdict == "incomplete")
    assert ("real-server" in report.evidence) == (verdict == "fail") and not report.serve_command


@pytest.mark.parametrize(
    ("at_fault", "here", "elsewhere"),
    [
        (["checkpoint"], True, True),
        (["release", "machine"], True, False),
        (["checkpoint", "release"], True, False),
        (["flags", "checkpoint"], True, False),
        (["flags"], False, False),
        (["machine", "release"], False, False),
    ],
)
def test_what_another_gpu_than_the_target_lacks_fails_nothing(at_fault, here, elsewhere):
    assert [failure._fails_the_files(at_fault, x) for x in (False, True)] == [here, elsewhere]


def test_a_server_that_hangs_is_given_the_stated_time(machine, checkpoint_of, command, monkeypatch):
    machine.install(hangs=True, stubborn=True)
    monkeypatch.setenv(process.TIMEOUT_VARIABLE, "1")
    result = command("verify", checkpoint_of(), "--static", "--serve")
    assert result.status == 3 and "It has 1 s to be ready" in result.err
    assert "server-not-ready" in result.out and process.TIMEOUT_VARIABLE in result.out
    assert "real-server" not in result.out.splitlines()[-1]


def test_an_exception_stops_it_too(machine, checkpoint_of, monkeypatch):
    machine.install(stubborn=True)
    monkeypatch.setattr(api, "score", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        qconvert.verify(checkpoint_of(), serve=True, static=True, **QUICK)
    assert len(machine.starts) == 1


HOLDER = """
import pathlib, signal, sys, tempfile, time
from qconvert.checks.serve import process
signal.signal(signal.SIGINT, signal.default_int_handler)
process.STOP_SECONDS = 0.2
line = process.ShellLine("vllm", {})
with process.running(line, process.new_log(), pathlib.Path(tempfile.mkdtemp())):
    print(flush=True)
    time.sleep(60)
"""


def soon(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_a_signal_to_qconvert(machine, number):
    machine.install(hangs=True, stubborn=True)
    with subprocess.Popen([sys.executable, "-c", HOLDER], stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert soon(lambda: len(machine.left) == 3)
        holder.send_signal(number)
    assert holder.returncode == -number
    assert soon(lambda: not machine.left) if number == signal.SIGKILL else not machine.left


def test_a_container_is_killed_if_its_client_does_not_stop_it(machine, checkpoint_of, monkeypatch):
    machine.install(hangs=True, stubborn=True)
    noted = f'[ "$1" = kill ] && echo "$2" > {machine.folder}/killed && exit'
    machine.script("docker", f'{noted}\necho abc > "${{2#--cidfile=}}"\nexec vllm "$@"')
    monkeypatch.setenv(process.TIMEOUT_VARIABLE, "0.5")
    line = "docker run --rm -p 127.0.0.1:{port}:8000 -v {checkpoint}:/model vllm/vllm-openai /model"
    qconvert.verify(checkpoint_of(), server_command=line, static=True, **QUICK)
    assert (machine.folder / "killed").read_text() == "abc\n"


def words_of(line, tmp_path, checkpoint="/m", flags=()):
    """What the program `show` is given, one word to a line."""
    text = read_template(line).filled(checkpoint, "1234", flags, tmp_path)
    return subprocess.check_output(["bash", "-c", text], text=True, cwd=tmp_path).splitlines()


@pytest.fixture
def show(machine):
    for name in ("show", "vllm"):
        machine.script(name, 'printf "%s\\n" $MARK "$@"')


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("MARK=1 show {checkpoint} { PORT }", "1 /m 1234"),
        ("show {checkpoint} \\\r\n  {flags}", "/m --tp 2 --host 127.0.0.1 --port 1234"),
        ("vllm serve {checkpoint} --port={port} | cat", "serve /m --host 127.0.0.1 --port=1234"),
        ("vllm serve --host 0.0.0.0 --port 99", "serve --host 0.0.0.0 --port 99"),
        ("""show {port} '{"a":{"b":1}}' {"c":1,"d":2}""", '1234 {"a":{"b":1}} {"c":1,"d":2}'),
        ('cd / && X=5; show {port} "${X}" ~root', f"1234 5 {Path('~root').expanduser()}"),
    ],
)
def test_lines_as_people_type_them(show, tmp_path, line, expected):
    assert words_of(line, tmp_path, flags=["--tp", "2"]) == expected.split()


@pytest.mark.parametrize(
    "line",
    [
        "show {checkpoint} {port}",
        'show "{checkpoint}" {port}',
        "show '{checkpoint}' {port}",
        "sh -c 'show {checkpoint} {port}'",
        """sh -c "show '{checkpoint}' {port}" """,
    ],
)
def test_a_path_stays_one_word_and_runs_nothing(show, tmp_path, line):
    folder = tmp_path / """a b'c"; : > hit; $(: > hit) `: > hit` {port}"""
    folder.mkdir()
    path, port = words_of(line, tmp_path, str(folder))
    assert (Path(path).resolve(), port) == (folder, "1234") and not (tmp_path / "hit").exists()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("  ", "is empty"),
        ("show 'a {port}", "not closed"),
        ("show {model} {port}", "cannot fill in"),
        ("vllm serve x --host gpu-box --port {port}", "asks on loopback"),
        ("show {checkpoint} | cat", "where the server listens"),
        ("docker run image {checkpoint}", "where the server listens"),
        ("docker run -it -p {port}:8000 image", "has -it"),
        ("sudo docker run --rm -d -p {port}:8000 image", "has -d"),
    ],
)
def test_a_line_that_cannot_work_is_refused(machine, show, line, words):
    machine.script("docker", "")
    machine.script("sudo", "")
    with pytest.raises(QconvertError, match=words):
        find_launcher(line, None)


def test_an_old_server_on_the_port_is_not_taken_for_the_new_one(machine, show):
    machine.script("docker", "")
    with socket.create_server(("127.0.0.1", 0)) as old:
        port = old.getsockname()[1]
        for line in (f"vllm serve x --port {port}", f"docker run -p {port}:8000 x --port 8000"):
            with pytest.raises(QconvertError, match=f"port {port} .* not free"):
                find_launcher(line, None)


def test_the_key_in_a_line_is_used_and_never_shown(machine, checkpoint_of, command):
    machine.install(fake={"key": "sk-very-secret"})
    line = "MARK=set vllm serve {checkpoint} --port {port} --api-key sk-very-secret &"
    quick = "--static", "--samples", 2, "--seq-len", 64, "--json"
    result = command("verify", checkpoint_of(), "--server-command", line, *quick)
    assert (result.status, machine.starts[0]["mark"]) == (0, "set")
    assert "very-secret" not in result.out + result.err


def test_the_server_settles_what_the_rules_leave_open(machine, checkpoint_of, tmp_path):
    def rename(config):
        config["architectures"] = ["NewForCausalLM"]

    folder = tiny.altered(checkpoint_of(kv_cache="none"), tmp_path / "unlisted", config=rename)
    options = {"no_reference": True, "server": "0.32", **QUICK}
    assert "architecture-unlisted" in tiny.by_code(qconvert.verify(folder, static=True))
    machine.install()
    report = qconvert.verify(folder, serve=True, **options)
    assert report.verdict == "pass" and report.serve_command
    assert {"server-confirms", "architecture-unlisted"} & {*tiny.by_code(report)} == {
        "server-confirms"
    }


def test_a_recipe_may_ask_for_a_server_but_never_holds_its_command(machine, model_of, tmp_path):
    from qconvert.batch.jobs import load_jobs

    recipe, keys = tmp_path / "recipe.yaml", f"model: {model_of()}\ntarget: h100\n"
    for more in ("serve: true", "verify: {serve: true}"):
        recipe.write_text(keys + more)
        (job,) = load_jobs([recipe])
        assert job.verify["serve"] and "serve" not in job.quantize
    (result,) = qconvert.run(recipe, output=tmp_path / "runs").jobs
    assert "on the PATH" in result.report.findings[0].message and not result.steps
    for more in ("server_command: show", "verify: {server-command: show}"):
        recipe.write_text(keys + more)
        with pytest.raises(QconvertError, match="never holds a command line"):
            load_jobs([recipe])


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda x: x, None),
        pytest.param(lambda x: x.flip(0), "server-differs", marks=pytest.mark.sweep),
        pytest.param(lambda x: x * 0 / 0, "server-not-finite", marks=pytest.mark.sweep),
    ],
)
def test_an_embedders_server_must_give_our_vectors(machine, tmp_path, change, code):
    source = with_steps(encoder(tmp_path / "embedder"), dense=False)
    model = AutoModel.from_pretrained(source).requires_grad_(False)

    def embed(handler, body):
        if handler.path != "/v1/embeddings":
            return False
        inputs = body["input"] if isinstance(body["input"][0], list) else [body["input"]]
        vectors = [model(torch.tensor([x])).last_hidden_state[0].mean(0) for x in inputs]
        return handler.send(200, {"data": [{"embedding": change(x).tolist()} for x in vectors]})

    machine.install(fake={"intercept": embed})
    options = {"target": "h100", "scheme": "fp8-dynamic", "serve": True}
    report = qconvert.quantize(source, output=tmp_path / "out", **options)
    assert [x.code for x in report.findings if x.severity == "error"] == [code] * bool(code)
    assert report.verdict == ("fail" if code else "pass") and "real-server" in report.evidence


def test_a_draft_is_served_only_with_a_target_that_the_user_names(machine, tmp_path):
    machine.install(fake={"vllm_version": "0.35.0"})
    make_draft(source := tmp_path / "draft", *DRAFTS["speculators"])
    options = {"target": "h100", "scheme": "fp8-dynamic", "output": tmp_path / "out"}
    with pytest.raises(QconvertError, match="target model"):
        qconvert.quantize(source, serve=True, **options)
    line = "vllm serve my/own --port {port} {flags}"
    report = qconvert.quantize(source, server_command=line, no_verify=True, **options)
    words = machine.starts[0]["words"]
    assert (report.verdict, report.endpoint["verdict"], words[1]) == ("pass", "pass", "my/own")
    assert json.loads(words[-1])["model"] == str(tmp_path / "out")


@pytest.mark.sweep
def test_a_server_that_takes_only_audio_is_started_but_proves_nothing(machine, folder_of):
    machine.install()
    report = qconvert.verify(folder_of("whisper"), serve=True, static=True)
    assert (report.verdict, report.evidence) == ("incomplete", ["rules"])
    assert "takes only audio" in report.skipped[-1] and len(machine.starts) == 1


@pytest.mark.parametrize(
    ("kind", "release", "is_open"),
    [
        ("olmo2", "0.32", True),
        ("olmo2", "0.33", False),
        ("llama", "0.32", False),
    ],
)
def test_the_fault_that_real_vllm_showed_on_amx_is_no_pass(folder_of, kind, release, is_open):
    report = qconvert.plan(folder_of(kind), target="cpu", scheme="int8", server=release)
    assert ("server-fault-cpu" in tiny.by_code(report)) == is_open
    assert report.verdict == ("incomplete" if is_open else "pass")


def test_an_encoder_that_vllm_would_take_for_a_generator_gets_the_pooling_runner(folder_of):
    encoder = folder_of("qwen2-Qwen2Model")
    reports = (qconvert.verify(encoder, server=x, static=True) for x in ("0.32", "0.35"))
    assert [x.serve_command.endswith("--runner pooling") for x in reports] == [True, False]


def test_the_server_that_a_line_starts_counts_before_a_folders_name(machine):
    line = "cd /envs/vllm && python -m sglang.launch_server --port {port} {flags}"
    assert find_launcher(line, None).release.name == "sglang"


@pytest.mark.sweep
def test_compare_starts_a_server_for_each_and_shows_its_speed(machine, checkpoint_of, command):
    machine.install(fake={"max_length": 512})  # room for the replies that are timed
    paths = [checkpoint_of(), shutil.copytree(checkpoint_of(), Path("copy").absolute())]
    done = command("compare", *paths, "--serve", "--samples", 2, "--seq-len", 64)
    assert done.status == 0 and "real-server" in done.out and "tokens/s" in done.out
    assert [x["words"][1] for x in machine.starts] == list(map(str, paths))


@pytest.mark.sweep
def test_the_started_server_replies_to_the_scored_rows(machine, checkpoint_of, engine, tmp_path):
    machine.install()
    rows = [{"prompt": x, "answer": scoring.chat_reply(engine, x, 5)} for x in scoring.PROMPTS]
    given = {"data": scoring.write_rows(tmp_path / "a.jsonl", rows), "max_new_tokens": 5}
    task = qconvert.verify(checkpoint_of(), serve=True, score="exact", **given, **QUICK).task
    assert (task["answered_by"], task["right"], task["gained"] is None) == (
        "server",
        "111111",
        False,
    )
