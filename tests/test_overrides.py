"""`run --set`."""

from pathlib import Path

import pytest
from runs import recipe

from qconvert import QconvertError
from qconvert.batch.jobs import load_jobs

ONE = "model: base\nscheme: int8\ntarget: sm90\n"
BOTH = "jobs: [{model: a, target: sm90}, {checkpoint: b}]"


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda text, *given: load_jobs([recipe(tmp_path / "recipes", text, "r.yaml")], given)


def test_values_take_their_keys_types_and_the_last_wins(jobs):
    text = ONE + "samples: 9\nverify: {max_kl: 1, samples: 3}\njobs: [{tp: 4}]"
    given = "tp=8", "TP=2", "max-kl=1e-3", "verify.min_top1=90%", "verify={seq_len: 16}"
    (job,) = jobs(text, *given, "samples=null", "server=0.20", "ignore=*.down_proj", "strict=yes")
    assert job.quantize == {
        **{"scheme": "int8", "target": "sm90", "tp": 2, "server": "0.20"},
        "ignore": ["*.down_proj"],
    }
    assert job.verify == {"samples": 3, "seq_len": 16}
    assert (job.limits.max_kl, job.limits.min_top1, job.limits.strict) == (1e-3, 0.9, True)


@pytest.mark.parametrize("folder", ["2026-01-31", "0600", "1.10", "lr=1e-5", "a: b #1", "no"])
def test_a_path_is_text_and_starts_from_the_current_folder(jobs, folder):
    (job,) = jobs(ONE + "tokenizer: words", f"model={folder}")
    assert (job.source, job.name) == (str(Path(folder).resolve()), "base-int8-sm90")
    assert job.quantize["tokenizer"] == str(Path("recipes/words").resolve())


@pytest.mark.parametrize(
    ("text", "given", "names"),
    [
        (ONE + "name: mine", "model=x", ["mine-int8-sm90"]),
        (ONE, "name=mine", ["mine-int8-sm90"]),
        (ONE, "model=[x, y]", ["x-int8-sm90", "y-int8-sm90"]),
        (ONE, "target=[a100, h100]", ["base-int8-sm80", "base-int8-sm90"]),
        (ONE.replace("model: base", ""), "model=x", ["r-int8-sm90"]),
        (ONE.replace("base", "[a, b]"), "model=x", ["r-int8-sm90"]),
        (ONE.replace("base", "[a, b]"), "model=./recipes/b", ["b-int8-sm90"]),
        (ONE + "jobs: [{target: sm80}, {target: sm86}]", "target=sm89", ["base-int8-sm89"]),
        (ONE + "tp: [1, 2]\nexclude: {tp: 1}", "exclude={tp: 2}", ["base-int8-sm90-tp1"]),
        (BOTH, "scheme=int8", ["a-int8-sm90", "b-verify"]),
    ],
)
def test_a_matrix_is_replaced_and_names_do_not_follow_the_model(jobs, text, given, names):
    assert [job.name for job in jobs(text, given)] == names


def test_a_source_is_set_only_for_its_own_kind_of_job(jobs):
    for given, sources in (("model=x", "xb"), ("checkpoint=x", "ax")):
        assert [Path(job.source).name for job in jobs(BOTH, given)] == list(sources)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        *((x, "lacks a key or a value") for x in ("model", "model=", "=x", "verify..data=x")),
        ("modle=x", "did you mean model"),
        ("verify.maxkl=1", "did you mean max_kl"),
        ("data=x", "belongs under `verify`"),
        ("push_to=me", "unknown key"),
        ("server_command=sh", "unknown key"),
        ("jobs.0.model=x", "cannot change `jobs`"),
        ("model.path=x", "correct that value"),
        ("tp=many", "integer"),
        ("scheme=int3", "int3"),
        ("max_kl=null", "drop the gate"),
        ("max_perplexity_rise=0.5", "greater than or equal to 1"),
        ("target=[h100", "not valid YAML"),
        ("checkpoint=x", "no job has a `checkpoint`"),
    ],
)
def test_a_slip_is_named(jobs, given, said):
    with pytest.raises(QconvertError, match=f"^--set .*{said}"):
        jobs(ONE, given)
