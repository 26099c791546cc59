"""The time that `quantize` says is left, and that `plan` foresees. Only fake clocks run here."""

import io
import json
import re
from contextlib import suppress
from itertools import count

import pytest
import tiny
from rich.console import Console
from test_resume import interrupt

import qconvert
from qconvert import cache, progress
from qconvert.commands.plan import decide
from qconvert.methods.refine.block_rounding import BlockRounder
from qconvert.options import QuantizeOptions
from qconvert.planning.timing import hardware
from qconvert.planning.timing.hardware import hardware_for
from qconvert.planning.timing.rates import Rate, Rates
from qconvert.planning.timing.timeline import Timeline, calibrating_on
from qconvert.progress import Tracker, duration
from scripts.check_kills import contents

REFINE = {"target": "sm120", "scheme": "nvfp4", "method": "refine", "device": "cpu"}
PLAIN = {"target": "sm120", "kv_cache": "none", "no_verify": True, "device": "cpu"}
BLOCKS = 10


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(progress, "clock", made := Clock())
    return made


@pytest.fixture(autouse=True)
def _no_rates_yet(monkeypatch, tmp_path):
    """The layouts stay in the cache, since each takes a while to derive."""
    monkeypatch.setattr("qconvert.planning.timing.rates.RATES_FORMAT", str(tmp_path))


@pytest.fixture
def timeline_of(model_of):
    def make(layers=2, **given):
        model = model_of() if layers == 2 else model_of(num_hidden_layers=layers)
        options = QuantizeOptions(model=model, **REFINE | given)
        return Timeline(decide(options), options)

    return make


def act_out(timeline, clock, pace=1000, fixed=20, stop_in=None, skipped=0):
    """A run on a machine `pace` times as slow as the nominal one. Returns its seconds."""
    started, device = clock.now, hardware_for("cpu", None).nominal
    with suppress(KeyboardInterrupt), timeline.running(started):
        for stage in list(timeline.stages):
            clock.now += fixed
            if stage.told_by == "none":
                continue
            each = pace * device.seconds(stage.counts + stage.spread) / BLOCKS
            name, done = (stage.name, skipped) if stage.told_by == "own" else ("", 0)
            with progress.progress(stage.name, BLOCKS, name) as advance:
                for block in range(BLOCKS):
                    is_skipped = block < done
                    clock.now += each / 50 if is_skipped else each + fixed * (block == done)
                    advance(1, is_skipped)
                    if stage.name == stop_in and block == 4:
                        raise KeyboardInterrupt
        timeline.finish()
    return clock.now - started


def seconds(timeline):
    return timeline.forecast()["seconds"]


def test_durations_take_the_unit_that_reads_best():
    shown = map(duration, (0.2, 99, 100, 5960, 6000, 35_000, 40_000))
    assert list(shown) == ["0 s", "99 s", "2 min", "99 min", "1.7 h", "9.7 h", "11 h"]


def test_a_rate_carries_to_another_size_without_its_fixed_costs(timeline_of, clock):
    assert seconds(timeline_of()) is None
    small = act_out(timeline_of(), clock, pace=50)
    assert timeline_of().forecast() == {"seconds": pytest.approx(small, 0.01), "untimed": []}
    planned = seconds(timeline_of(layers=4))
    assert planned == pytest.approx(large := act_out(timeline_of(layers=4), clock, 50), 0.01)
    assert 1.1 * small < large < 1.8 * small


def test_each_line_tells_the_time_left_for_the_whole_command(timeline_of, clock, monkeypatch):
    act_out(timeline_of(), clock)
    said = []
    monkeypatch.setattr(progress, "say", lambda line: said.append((clock.now, line)))
    act_out(timeline_of(), clock)
    pattern = r"(.+): \d+%, about .+ left, and about (\S+) (s|min|h) in all"
    told = [(now, found) for now, line in said if (found := re.fullmatch(pattern, line))]
    assert {x[1] for _, x in told} >= {"study", "refine", "compare", "judge"}
    for now, found in told:
        unit = {"s": 1, "min": 60, "h": 3600}[found[3]]
        assert float(found[2]) * unit == pytest.approx(clock.now - now, abs=max(30, unit / 10))


def test_a_first_run_judges_the_later_stages_by_the_first(timeline_of, clock, capsys):
    whole = act_out(timeline_of(), clock, pace=10_000, fixed=0)
    lines = re.findall(r"keys: \d+%, about .+ left, and (.+) in all", capsys.readouterr().err)
    assert lines[0].startswith("at least")
    assert float(re.fullmatch(r"about (\S+) h", lines[-1])[1]) * 3600 == pytest.approx(whole, 0.1)


def test_the_bar_shows_it_too(timeline_of, clock, monkeypatch):
    act_out(timeline_of(), clock)
    screen = Console(file=io.StringIO(), force_terminal=True, force_interactive=True, width=120)
    monkeypatch.setattr(progress, "Console", lambda **_: screen)
    act_out(timeline_of(), clock, stop_in="study")
    assert re.search(r"study.*50%.*about .* left, and about .* in all", screen.file.getvalue())


def test_skipped_blocks_do_not_change_the_rate(timeline_of, clock):
    whole = act_out(timeline_of(), clock)
    assert act_out(timeline_of(), clock, skipped=7) < whole / 2
    assert seconds(timeline_of()) == pytest.approx(whole, 0.01)


def test_an_interrupted_run_leaves_its_rate(timeline_of, clock):
    act_out(timeline_of(), clock, fixed=0, stop_in="keys")
    planned = seconds(timeline_of())
    assert planned == pytest.approx(act_out(timeline_of(), clock, fixed=0), 0.01)


def test_so_does_one_that_is_killed(timeline_of, clock):
    timeline = timeline_of()
    with timeline.running(0), progress.progress("", BLOCKS, "refine") as advance:
        for _ in range(3):
            clock.now += 20
            advance(1)
        assert seconds(timeline_of()) > 200


def test_the_rate_is_for_the_tokens_that_were_really_read(timeline_of, clock):
    whole = act_out(timeline_of(), clock)
    with (short := timeline_of()).running(0):
        calibrating_on(4, 100)
    assert act_out(short, clock) < whole / 2
    assert seconds(timeline_of()) == pytest.approx(whole, 0.01)


def test_the_first_burst_of_several_workers_is_no_pace(clock):
    tracker, paces = Tracker(80), []
    for block in range(24):
        clock.now += 1 if block % 8 else 73
        tracker(1)
        paces.append(tracker.pace)
    assert paces[:8] == [None] * 8 and all(400 < x <= 800 for x in paces[8:])


def test_a_long_wait_for_the_first_share_is_no_fixed_cost(clock):
    tracker = Tracker(8)
    clock.now += 1000
    for _ in range(8):
        tracker(1)
    tracker.finish()
    assert tracker.pace == 1000 - progress.MOST_WARMING_SECONDS


def test_a_stage_that_nothing_has_timed_makes_it_a_lower_bound(
    timeline_of, clock, command, model_of
):
    line = "plan", model_of(), "--target", "sm120", "--device", "cpu", "--kv-cache", "none"
    assert "  time      not known until" in command(*line).out
    act_out(timeline_of(**PLAIN, scheme="auto", method="auto"), clock)
    assert "  time      at least 61 s;" in command(*line).out  # starting, and writing
    assert json.loads(command(*line, "--json").out)["plan"]["time"]["untimed"] == [
        "compare",
        "judge",
    ]
    act_out(timeline_of(), clock)
    assert "  time      about " in command(*line).out
    assert "  time      not known until" in command(*line, "--ray", "local").out


def test_a_toy_says_nothing_of_a_large_model():
    rates = Rates(hardware_for("cpu", None))
    rates.learn("write", Rate("disk", 0.01, 90, 0))
    assert (rates.pace("write", 0.1), rates.pace("write", 100, "disk")) == (90, None)
    rates.learn("write", Rate("disk", 2, 3, 0))
    assert (rates.pace("write", 0.1), rates.pace("write", 1000)) == (90, 3)


@pytest.mark.parametrize(
    "stored", [b"\xff", b"[]", b'{"a": 1}', b'{"keys": [["device", 1, NaN, 0]]}', b'{"a": [[1]]}']
)
def test_a_damaged_entry_only_means_no_estimate(timeline_of, clock, monkeypatch, stored):
    write, timeline = cache.write, timeline_of()
    with monkeypatch.context() as patch:
        patch.setattr(cache, "write", lambda key, _: write(key, stored))
        act_out(timeline, clock)
    assert seconds(timeline_of()) is None
    assert act_out(timeline_of(), clock) == pytest.approx(seconds(timeline_of()), 0.01)


def test_without_a_cache_nothing_is_kept(timeline_of, clock, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setenv("QCONVERT_CACHE_GB", "0")
        act_out(timeline_of(), clock)
    assert "refine: 50%, about" in capsys.readouterr().err and seconds(timeline_of()) is None


def test_rates_are_kept_apart_by_what_they_depend_on(tmp_path, monkeypatch):
    def put_gpus(name):
        for number in range(4):
            file = tmp_path / f"proc/driver/nvidia/gpus/{number}/information"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"Model: \t\t {name}\nIRQ: {number}\n")

    monkeypatch.setattr(hardware, "_ROOT", tmp_path)
    for name in hardware._VISIBLE:
        monkeypatch.delenv(name, raising=False)
    cpu = hardware_for("cpu", None)
    assert hardware_for("auto", None) == hardware_for("all", None) == cpu
    put_gpus("NVIDIA H100")
    one = hardware_for("auto", None)
    assert one == hardware_for("cuda:2", None) and one.gpus == ("NVIDIA H100",)
    assert hardware_for("all", None) == hardware_for("auto", "local")
    kinds = [cpu, one, hardware_for("all", None), hardware_for("cpu", "local")]
    put_gpus("NVIDIA L4")
    kinds.append(hardware_for("auto", None))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hardware_for("auto", None) == cpu
    monkeypatch.setenv("OMP_NUM_THREADS", "977")
    assert len({*kinds, hardware_for("cpu", None)}) == 6


def test_quantize_teaches_plan_and_its_files_do_not_show_it(model_of, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "clock", count().__next__)
    given = {"target": "sm120", **tiny.QUICK}
    assert qconvert.plan(model_of(), **given).plan["time"]["seconds"] is None
    first, second = (
        qconvert.quantize(model_of(), output=tmp_path / x / "out", no_verify=True, **given)
        for x in "ab"
    )
    assert qconvert.plan(model_of(), **given).plan["time"]["seconds"] > 0
    assert first.plan == second.plan and "time" not in first.plan
    assert contents(tmp_path / "a/out") == contents(tmp_path / "b/out")


@pytest.mark.parametrize(
    "given",
    [
        {"scheme": "nvfp4", "no_verify": True},
        *(
            pytest.param(x, marks=pytest.mark.sweep)
            for x in (
                {"kv_cache": "none"},
                {"scheme": "int8", "no_verify": True},
                {"max_size": "500kB", "method": "refine", "no_verify": True},
                {"scheme": "int8", "method": "smoothquant", "no_verify": True},
            )
        ),
    ],
)
def test_a_real_run_goes_through_the_planned_stages(model_of, tmp_path, monkeypatch, given):
    ended, end_stage = [], Timeline._end_stage

    def noted(timeline):
        stage, own = timeline.stages[timeline._at], timeline._own
        assert stage.told_by != "own" or own.done == own.total > 0
        ended.append((stage, timeline))
        end_stage(timeline)

    monkeypatch.setattr(Timeline, "_end_stage", noted)
    qconvert.quantize(model_of(), output=tmp_path / "out", target="sm120", **tiny.QUICK, **given)
    assert [stage for stage, _ in ended] == ended[0][1].stages


@pytest.mark.sweep
def test_a_resumed_refine_learns_from_the_blocks_that_it_rounds(
    model_of, tmp_path, monkeypatch, clock
):
    model, real = model_of(num_hidden_layers=4), BlockRounder.round
    monkeypatch.setattr("qconvert.checkpoint.output.write.SHARD_BYTES", 1)
    interrupt(model, tmp_path / "out", BlockRounder, "round", 3, **REFINE)

    def slowly(*given):
        clock.now += 100
        return real(*given)

    monkeypatch.setattr(BlockRounder, "round", slowly)
    qconvert.quantize(model, output=tmp_path / "out", no_verify=True, **REFINE, **tiny.QUICK)
    options = QuantizeOptions(model=model, no_verify=True, **REFINE, **tiny.QUICK)
    assert clock.now == 200 and seconds(Timeline(decide(options), options)) == pytest.approx(
        400, 0.01
    )
