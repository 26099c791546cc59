"""`--target h100,a100`: one checkpoint that several GPUs serve."""

import json
import shutil
from importlib import import_module
from itertools import combinations
from xml.etree import ElementTree

import pytest
import tiny
import torch
from runs import recipe
from tiny import altered, by_code

import qconvert
from qconvert import QconvertError
from qconvert.batch.cluster import Node, choose_nodes
from qconvert.batch.jobs import load_jobs
from qconvert.batch.steps import Step
from qconvert.checkpoint.output.staging import Stage
from qconvert.checks.forward.reference_run import ReferenceRun
from qconvert.commands import verify_forward
from qconvert.commands.device import resolve_fleet
from qconvert.commands.plan import decide
from qconvert.findings import has_error
from qconvert.options import PlanOptions
from qconvert.reports.html import render
from qconvert.reports.junit import junit_xml
from qconvert.servers.versions import parse_server
from qconvert.targets.gpus import TARGETS, card_name, usable_memory

pytest_plugins = ["runs"]

UP, DOWN = (f"model.layers.1.mlp.{x}_proj" for x in ("up", "down"))
SHORT = {"samples": 2, "seq_len": 24}


def names(text):
    return [x.name for x in resolve_fleet(text, "cpu")]


def members(report):
    return {x["target"]: x for x in report.fleet or report.plan["fleet"]}


def costs(report):
    return {x["target"]: x["alone"]["costs"] for x in report.plan["fleet"]}


@pytest.mark.parametrize(
    "text",
    [
        *("h100,a100", " A100 , H100, ", "h100,a100,H100-SXM5-80GB,a100 80gb"),
        *("h100 a100", "h100+a100", "sm90,a100,h100,8.0"),
    ],
)
def test_a_list_is_read_however_it_is_typed(text):
    assert names(text) == ["A100", "H100"]


def test_cards_of_one_architecture_stay_apart_and_auto_is_this_machine():
    assert names("a100,RTX PRO 6000,A100 40GB,auto") == ["A100 40GB", "A100", "RTX PRO 6000", "cpu"]
    for text in ("h100 nvl", "RTX 3080 Ti", "rtx 4060 ti 8gb", "sm120 96GB", "9.0", "l4"):
        assert usable_memory(card_name(text)) == usable_memory(text)


@pytest.mark.parametrize(("text", "said"), [(" , ", "names no GPU"), ("h100,a1000", "'a1000'")])
def test_a_bad_list_is_refused(text, said):
    with pytest.raises(QconvertError, match=said):
        names(text)


def test_a_fleet_of_one_is_a_single_target(model_of):
    alone = qconvert.plan(model_of(), target="h100")
    assert qconvert.plan(model_of(), target="H100, sm90, h100,") == alone
    assert qconvert.plan(model_of(), target=["h100", "a100"]).target == "sm80,sm90"
    assert (alone.target, alone.plan["fleet"], alone.fleet) == ("sm90", [], [])


def test_a_repeated_flag_means_the_last_and_warns(command, model_of):
    done = command("plan", model_of(), "--target", "h100", "--target=a100", "--json")
    assert json.loads(done.out)["target"] == "sm80" and "--target is repeated" in done.err
    assert "repeated" not in command("plan", model_of(), "--target", "h100,a100").err


@pytest.mark.parametrize(
    ("target", "server", "scheme"),
    [
        ("h100,a100", None, "int8"),
        ("t4,h100", None, "int8"),
        ("h100,b200", None, "fp8-dynamic"),
        ("mi300x,h100", None, "fp8-dynamic"),
        ("a100,sm120", None, "fp8-dynamic"),  # int8 would need a flag
        ("mi250,b200", None, "int8"),  # fp8 does not run on the first
        ("t4,b200", None, "fp8-dynamic"),
        ("t4,b200", "vllm==0.15.0", "int8"),
    ],
)
def test_auto_takes_the_scheme_that_the_worst_member_runs_best(model_of, target, server, scheme):
    report = qconvert.plan(model_of(), target=target, server=server)
    assert (report.verdict, report.plan["scheme"]) == ("pass", scheme)


@pytest.mark.sweep
@pytest.mark.parametrize("server", ["vllm", "0.11.2", "0.20.0", "sglang"])
def test_two_gpus_that_each_serve_a_model_alone_have_a_plan_together(model_of, server):
    def planned(target, **options):
        return decide(PlanOptions(model_of(head_dim=64), target=target, server=server, **options))

    eight_bits = [
        {x for x in TARGETS if not has_error(planned(x, scheme=scheme).findings)}
        for scheme in ("int8", "fp8-dynamic")
    ]
    with_cache = {x for x in TARGETS if planned(x).kv_scales}
    for pair in map(set, combinations(TARGETS, 2)):
        plan = planned(",".join(pair))
        assert has_error(plan.findings) != any(pair <= x for x in eight_bits), pair
        assert bool(plan.kv_scales) == (pair <= with_cache), pair


def test_the_plan_says_what_each_runs_and_gives_up(command, model_of):
    report = qconvert.plan(model_of(head_dim=64), target="sm120,a100")
    modes = {name: [x["mode"] for x in own["kernels"]] for name, own in members(report).items()}
    assert (report.target, modes) == ("sm80,sm120", {"sm80": ["weight-only"], "sm120": ["native"]})
    assert costs(report)["sm120"] == {}
    assert costs(report)["sm80"]["scheme"] == "fp8-dynamic in place of int8"
    assert costs(report)["sm80"]["arithmetic"] == "weight-only in place of native"
    # The single GPU's remedy, int8, would crash the other.
    fallback = by_code(report)["scheme-fallback"]
    assert "A100 (sm80)" in fallback.message and "int8" not in fallback.fix
    shown = command("plan", model_of(), "--target", "h100,a100").out
    assert "H100 (sm90)" in shown and "scheme: int8 in place of fp8-dynamic" in shown


def test_experts_are_listed_with_their_own_kernels(family_of):
    report = qconvert.plan(family_of("qwen3_moe"), target="h100,a100")
    for own in members(report).values():
        assert {(x["layers"], x["mode"]) for x in own["kernels"]} == {
            ("dense", "native"),
            ("experts", "native"),
        }


def test_a_scheme_that_one_member_cannot_run_writes_nothing(model_of, tmp_path):
    output = tmp_path / "out"
    report = qconvert.quantize(model_of(), target="h100,mi300x", scheme="nvfp4a16", output=output)
    finding = by_code(report)["scheme-unsupported"]
    assert (report.verdict, finding.where, output.exists()) == ("fail", "gfx942", False)
    assert "MI300X" in finding.message and "int8 or fp8-dynamic" in finding.fix


def test_padding_suits_every_kernel(model_of):
    def widths(target):
        model = model_of(intermediate_size=200)
        report = qconvert.plan(model, target=target, scheme="fp8-dynamic", tp=2)
        return report, report.plan["padding"][0]["padded_width"]

    report, width = widths("mi300x,a100")
    assert (widths("mi300x")[1], widths("a100")[1], width) == (224, 256, 256)
    assert costs(report)["gfx942"]["padding"] == "intermediate_size 256 in place of 224"
    assert costs(report)["gfx942"]["size"].endswith("larger")


def test_the_cache_is_what_all_serve(model_of):
    model = model_of(head_dim=64)
    report = qconvert.plan(model, target="h100,t4")
    assert report.plan["kv_cache"] == "none" and "kv_cache" in costs(report)["sm90"]
    forced = qconvert.plan(model, target="h100,t4", kv_cache="fp8")
    assert forced.verdict == "fail" and "T4" in by_code(forced)["kv-cache-unsupported"].message

    def kinds(target):
        plan = decide(PlanOptions(model, target=target, server="vllm==0.22.0"))
        return {kind for _, kind in plan.kv_scales.values()}

    assert (kinds("h100"), kinds("h100,mi300x")) == ({"q", "k", "v"}, {"k", "v"})


def test_an_fp32_source_is_stored_in_a_type_that_all_have(model_of, tmp_path):
    model, folder = model_of(dtype=torch.float32), tmp_path / "out"
    given = {"method": "nearest", "no_verify": True}
    report = qconvert.quantize(model, target="h100,t4", output=folder, **given)
    assert tiny.read_tensors(folder)["lm_head.weight"].dtype == torch.float16
    assert costs(report)["sm90"]["dtype"] == "float16 in place of bfloat16"
    assert "dtype" not in costs(report)["sm75"]
    # The plan has told the members. Any other GPU is warned.
    judged = qconvert.verify(folder, reference=model, target="h100,t4,b200", static=True)
    assert [
        [x["code"] for x in own["findings"] if x["where"] == "dtype"] for own in judged.fleet
    ] == [[], [], ["config-changed"]]


def test_each_card_must_hold_it(model_of):
    report = qconvert.plan(model_of(), target="a100,a100 1GB")
    fit = [(x["name"], x["fits"]) for x in report.plan["fleet"]]
    assert (report.target, fit) == ("sm80", [("A100 1GB", False), ("A100", True)])
    assert "A100 1GB" in by_code(report)["memory-insufficient"].message


@pytest.mark.parametrize(
    ("target", "schemes"),
    [
        ("h100,b200", ["nvfp4", "fp8-dynamic"]),
        ("h100,a100", ["nvfp4a16", "int8"]),
        ("mi300x,b200", ["fp8-dynamic"]),
    ],
)
def test_a_mix_takes_only_what_all_run(model_of, target, schemes):
    report = qconvert.plan(model_of(), target=target, max_size="500kB")
    assert (report.verdict, report.plan["max_size"]["schemes"]) == ("pass", schemes)


def test_the_order_changes_no_byte_and_the_record_keeps_the_fleet(command, model_of, tmp_path):
    given = "quantize", model_of(), "--scheme", "fp8", "--kv-cache", "none", "--no-verify"
    assert command(*given, "--target", "h100,a100").status == 0
    folder = tmp_path / "model-fp8-dynamic-sm80-sm90"
    first = tiny.snapshot(folder)
    assert command(*given, "--target", "A100, h100", "--overwrite").status == 0
    assert tiny.snapshot(folder) == first
    report = qconvert.verify(folder, static=True)
    assert (report.target, list(members(report))) == ("sm80,sm90", ["sm80", "sm90"])
    alone = [qconvert.verify(folder, static=True, target=x).oldest_server for x in ("t4", "h100")]
    assert alone[0] != alone[1]
    assert qconvert.verify(folder, static=True, target="h100,t4").oldest_server == alone[0]


def test_each_member_gets_its_own_command(command, model_of, tmp_path):
    folder = tmp_path / "out"
    given = {"scheme": "int8", "method": "nearest", "kv_cache": "none", **SHORT}
    report = qconvert.quantize(
        model_of(), target="a100,b200", output=folder, no_verify=True, **given
    )
    has_flag = {k: "--linear-backend" in x["serve_command"] for k, x in members(report).items()}
    assert has_flag == {"sm80": False, "sm100": True}
    assert "--linear-backend" in report.serve_command
    assert (
        "fp8-dynamic"
        not in by_code(qconvert.plan(model_of(), target="mi250,b200"))["server-flag-needed"].fix
    )
    shown = command("verify", folder, "--static").out
    assert "# on sm80\n" in shown and "# on sm100\n" in shown
    assert render({"job": report}).count("vllm serve") == 2
    assert str(tmp_path) not in (folder / "qconvert.json").read_text()


@pytest.mark.parametrize(("machine", "has_flag"), [("sm80", False), ("sm100", True), ("cpu", True)])
def test_serve_starts_this_machines_command(checkpoint_of, monkeypatch, machine, has_flag):
    def serve(launcher, checkpoint, read, *rest):
        raise QconvertError(read(parse_server(None)).command, "")

    monkeypatch.setattr("qconvert.commands.verify_serve.serve", serve)
    monkeypatch.setattr("qconvert.checks.serve.launcher.find_launcher", lambda *_: "a launcher")
    module = import_module("qconvert.commands.verify")
    monkeypatch.setattr(module, "check_machine", lambda *_: TARGETS[machine])
    folder = checkpoint_of("int8", "sm80", kv_cache="none")
    with pytest.raises(QconvertError, match="vllm serve") as started:
        qconvert.verify(folder, target="a100,b200", static=True, serve=True)
    assert ("--linear-backend" in started.value.message) == has_flag


def test_verify_runs_each_arithmetic_once_and_the_original_once(checkpoint_of, monkeypatch):
    ran, originals, real = [], [], (verify_forward.run_checks, ReferenceRun._run)
    monkeypatch.setattr(
        verify_forward, "run_checks", lambda *x: ran.append(x[0].report.target) or real[0](*x)
    )
    monkeypatch.setattr(ReferenceRun, "_run", lambda *x: originals.append(1) or real[1](*x))
    folder = checkpoint_of(kv_cache="none")
    report = qconvert.verify(folder, target="b200,a100,h100", **SHORT)
    assert (report.verdict, ran, len(originals)) == ("pass", ["sm80", "sm90"], 1)
    kl = {name: x["metrics"]["kl_mean"] for name, x in members(report).items()}
    assert kl["sm80"] < kl["sm90"] == kl["sm100"] == report.metrics["kl_mean"]


@pytest.mark.sweep
def test_a_member_is_judged_as_it_would_be_alone(checkpoint_of):
    folder = checkpoint_of(kv_cache="none")
    alone = [qconvert.verify(folder, target=x, **SHORT).metrics for x in ("a100", "h100")]
    between = sum(x["kl_mean"] for x in alone) / 2
    gated = qconvert.verify(folder, target="a100,h100", max_kl=between, **SHORT)
    assert [x["metrics"] for x in gated.fleet] == alone
    assert [x["verdict"] for x in gated.fleet] == ["pass", "fail"]
    assert "H100" in by_code(gated)["kl-above-limit"].message


def test_an_overflow_on_one_member_fails_the_fleet_and_names_it(checkpoint_of, tmp_path):
    def rebalance(tensors):  # the same function, with a huge activation in the middle
        tensors[f"{UP}.weight_scale"] *= 2.0**20
        tensors[f"{UP}.bias"] *= 2.0**20
        tensors[f"{DOWN}.weight_scale"] /= 2.0**20

    folder = altered(checkpoint_of("int8", "sm80", kv_cache="none"), tmp_path / "wide", rebalance)
    report = qconvert.verify(folder, target="h100,t4", no_reference=True, **SHORT)
    assert (report.verdict, [x["verdict"] for x in report.fleet]) == ("fail", ["fail", "pass"])
    assert "T4 (sm75)" in by_code(report)["output-not-finite"].message
    assert not any(x["serve_command"] for x in (*report.fleet, vars(report)))
    (failure,) = ElementTree.fromstring(junit_xml({"job": report})).iter("failure")
    assert "T4 (sm75)" in failure.get("message")


def test_unfinished_work_goes_on_in_any_order_but_for_no_other_fleet(
    model_of, tmp_path, monkeypatch, capsys
):
    def stop(stage):
        raise KeyboardInterrupt

    def is_resumed(target):
        given = {"scheme": "fp8", "kv_cache": "none", "no_verify": True}
        with pytest.raises(KeyboardInterrupt):
            qconvert.quantize(model_of(), target=target, output=tmp_path / "out", **given)
        return "Resuming" in capsys.readouterr().err

    monkeypatch.setattr(Stage, "place", stop)
    assert list(map(is_resumed, ("h100,a100", "A100, h100", "h100,b200"))) == [False, True, False]


def test_no_machine_is_a_whole_fleet(checkpoint_of):
    with pytest.raises(QconvertError, match="no machine is every GPU"):
        qconvert.verify(checkpoint_of(), target="h100,a100", require_native=True)


def test_repair_suits_every_member(checkpoint_of, tmp_path):
    folder, output = checkpoint_of(), tmp_path / "out"
    before = qconvert.verify(folder, target="h100,t4", static=True)
    assert [x["verdict"] for x in before.fleet] == ["fail", "pass"]
    report = qconvert.repair(folder, target="h100,t4", output=output, no_verify=True)
    assert (report.verdict, report.target) == ("pass", "sm75,sm90")
    assert not any(name.endswith("k_scale") for name in tiny.read_tensors(output))


def test_in_a_recipe_a_string_is_a_fleet_and_a_list_a_matrix(tmp_path):
    def jobs(text):
        return [x.name for x in load_jobs([recipe(tmp_path, f"model: org/m\n{text}")])]

    assert jobs("target: h100, a100") == ["m-int8-sm80-sm90"]
    assert jobs("target: [h100,a100]") == ["m-fp8-dynamic-sm90", "m-int8-sm80"]
    both = 'target: ["h100,a100", h100]\nexclude: '
    assert jobs(both + '{target: "A100,sm90"}') == ["m-fp8-dynamic-sm90"]
    assert jobs(both + "{target: h100}") == ["m-int8-sm80-sm90"]


def test_a_job_is_gated_on_every_member_and_kept_in_any_order(run, tmp_path):
    keys = {"scheme": "fp8-dynamic", "kv_cache": "none", "verify": SHORT}
    first = run(target="h100,a100", **keys)
    assert (first.name, first.report.verdict) == ("tiny-fp8-dynamic-sm80-sm90", "pass")
    card = (tmp_path / "runs" / first.name / "README.md").read_text()
    assert "| A100 (sm80) | pass |" in card and "in place of int8" in card
    between = sum(x["metrics"]["kl_mean"] for x in first.report.fleet) / 2
    baseline = shutil.copy(tmp_path / "runs/summary.json", tmp_path)
    again = run(target="A100, h100", max_kl=between, options={"baseline": baseline}, **keys)
    assert (again.steps, again.baseline["compared"]) == ([], True)
    lesser, worst = (x["samples"] for x in again.report.fleet)
    assert lesser and lesser != worst == again.report.breakdown["samples"]
    assert [x["verdict"] for x in again.report.fleet] == ["pass", "fail"]


def test_a_cluster_verifies_on_a_member():
    nodes = [Node(x, 8, 1, x) for x in ("sm89", "sm90")]
    assert choose_nodes(nodes, Step("job", "verify", "", "sm80,sm90", {})) == (nodes[1:], 1)


def test_targets_tells_what_all_run(command):
    document = json.loads(command("targets", "--target", "mi300x,h100", "--json").out)
    assert [x["name"] for x in document["targets"]] == ["sm90", "gfx942"]
    fleet = document["fleet"]
    assert (fleet["default_scheme"], fleet["schemes"]["nvfp4a16"]) == ("fp8-dynamic", "no")
    assert "One checkpoint for sm80,sm90" in command("targets", "--target", "h100,a100").out
