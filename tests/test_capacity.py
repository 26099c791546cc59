"""What quantizing buys: the cards needed and the tokens of cache, beside 16 bits."""

import pytest
import tiny
from fake_server import Engine, Fake, serving

import qconvert
from qconvert.reports.html import render
from qconvert.reports.serving import about, capacity_lines
from qconvert.reports.terminal import print_report
from scripts.bench_plan import QWEN_72B, write_headers

FREE = {"kv_cache": "none", "method": "nearest"}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_headers(tmp_path_factory.mktemp("qwen") / "model", QWEN_72B)


def test_a_72b_model_needs_fewer_cards_and_is_compared_on_equal_ones(qwen, command):
    report = qconvert.plan(qwen, target="RTX PRO 5000", tp=2)
    ((entry,), plan) = report.capacity, report.plan
    before, after = entry["before"], entry["after"]
    # Three cards would hold 145 GB, but its 64 heads do not split in three.
    assert (before["cards"], after["cards"], entry["tp"]) == (4, 2, 4)
    room = 0.9 * entry["gpu_memory"] - 2**30 - plan["source_bytes"] / 4
    assert before["cache_tokens"] == pytest.approx(room / (80 * 2 * 2 * 128 * 2), rel=1e-3)
    assert after["by_tp"]["2"] == plan["cache_tokens"] < after["cache_tokens"]
    out = command("plan", qwen, "--target", "RTX PRO 5000", "--tp", 2).out
    assert "2 x RTX PRO 5000, where 16 bits need 4" in out
    assert "tokens on 4 cards, where 16 bits" in out
    assert f"; about {about(plan['cache_tokens'])} on 2 cards" in out


def test_an_architecture_gets_an_example_and_a_stated_memory_is_told(model_of):
    def lines(**given):
        return dict(capacity_lines(qconvert.plan(model_of(), **given).capacity))

    assert lines(target="sm90")["cards"].startswith("1 x H100 (an example")
    assert lines(target="sm90", gpu_memory="24GB")["cards"] == "1 x sm90 with 24 GiB, as in 16 bits"
    assert lines(target="cpu") == {}


@pytest.mark.parametrize(
    ("scheme", "target"),
    [("nvfp4a16", "h100"), pytest.param("w4a16", "a100,h100,h200", marks=pytest.mark.sweep)],
)
def test_the_files_alone_give_the_plans_figures(model_of, tmp_path, scheme, target):
    model, given = model_of(intermediate_size=328, head_dim=64), {"target": target, "tp": 2}
    out = tmp_path / "out"
    made = qconvert.quantize(model, scheme=scheme, output=out, no_verify=True, **given | FREE)
    assert made.plan["padding"] and len(made.capacity) == len(target.split(","))
    found = qconvert.verify(out, static=True, **given)
    for ours, theirs in zip(found.capacity, made.capacity, strict=True):
        assert ours["after"] == theirs["after"] and ours["card"] == theirs["card"]
        # Only the biases stay padded.
        assert ours["before"]["by_tp"] == pytest.approx(theirs["before"]["by_tp"], abs=1)
    assert found.kernels[0]["mode"] == "weight-only" and "1 x H100" in render({"out": found})


@pytest.mark.sweep
def test_the_card_has_it_and_only_a_server_gives_a_speed(model_of, tmp_path, capsys):
    out = tmp_path / "out"
    report = qconvert.quantize(model_of(), target="RTX 5090", output=out, **tiny.QUICK)
    print_report(report)
    shown = capsys.readouterr().out
    assert "1 x RTX 5090" in shown and "(2.0x)" in shown and "speed" not in shown
    assert "- **cards** 1 x RTX 5090" in (out / "README.md").read_text()
    with serving(Fake(Engine(model_of()), max_length=512)) as url:
        served = qconvert.verify(model_of(), static=True, endpoint=url, samples=2, seq_len=32)
    print_report(served)
    assert served.endpoint["speed"]["tokens_per_second"] > 0
    assert "tokens a second on that server" in capsys.readouterr().out
