import json
from html.parser import HTMLParser

import pytest
import tiny

from qconvert.findings import Finding
from qconvert.reports.files import write_pages
from qconvert.reports.html import render
from qconvert.reports.report import Report

HOSTILE = "\"'><script>alert(1)</script><img src=x onerror=y>&{{7*7}}\x1b[2J\x00\ud800\u202e"
SHOWN = HOSTILE[:-7] + r"\x1b[2J\x00\ud800\u202e"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def full_report(word="plain", blocks=90):
    """With every section, and `word` in every place that text from outside can reach."""

    def layer(name, kind, error, damaged=False):
        rest = {"yardstick": 0.02, "gain": 0.0, "damaged": damaged, "fp16_headroom": None}
        return {"name": name, "kind": kind, "error": error, **rest}

    layers = [layer(f"{word}.{n}", "block", 0.02 + n / 1e4) for n in range(blocks)]
    layers += [layer(f"{word}.7.mlp", "part", 0.9, True), layer(word, "head", 0.0)]
    exchange = {"prompt": word, "reply": word}
    answer = {"probe": word, "answer": word, "reference_answer": word, "probability": 0.5}
    sight = {"probe": word, "answer": word, "checkpoint_answer": word, "reply": word}
    return Report(
        verdict="fail",
        checkpoint=word,
        reference=word,
        schemes=[word],
        skipped=[word],
        serve_command=word,
        targets={"sm90": word},
        findings=[Finding("layer-damaged", "error", word, word, word, count=30, also=(word,))],
        metrics={"kl_mean": 0.25, "kl_stderr": 0.01, "top1_agreement": 0.8, "tokens": 4096},
        layers=layers,
        replies=[exchange | {"reference_reply": word}, exchange],
        answers=[answer],
        breakdown={
            "kinds": [{"name": word, "tokens": 9, "kl_mean": 0.0, "top1_agreement": 1.0}],
            "positions": [{"start": 0, "stop": 9, "tokens": 9, "kl_mean": 0.0}],
            "histogram": [{"low": 0, "high": None, "tokens": 9}],
            "causes": {"weights": 0.1, "kv_cache": -0.001},
        },
        endpoint={
            **dict.fromkeys(("url", "model", "version", "weights"), word),
            **{"verdict": "fail", "files_verdict": "pass", "metrics": {"gap": 1.0}},
            "replies": [exchange | {"checkpoint_reply": word}],
            "answers": [sight | {"is_flipped": True}],
        },
        repair={"from": word, "changed": [word], "not_mended": [word]},
    )


def test_names_and_replies_stay_text_everywhere(tmp_path):
    path = tmp_path / "page.html"
    write_pages({HOSTILE: full_report(HOSTILE), "other": Report()}, None, path)
    page = Page(path.read_text(encoding="utf-8"))
    plain = Page(render({"plain": full_report(), "other": Report()}))
    assert page.tags == plain.tags
    assert [name for name, _ in page.attributes] == [name for name, _ in plain.attributes]
    assert page.text.count(SHOWN) == plain.text.replace(".plot", "").count("plain")
    assert not set(page.text) & set("\x00\x1b\u202e")


def test_the_page_needs_nothing_from_outside():
    text = render({"a": full_report(), "b": Report()})
    page = Page(text)
    assert not {"script", "link", "img", "iframe"} & set(page.tags)
    assert all(value.startswith("#") for name, value in page.attributes if name in ("href", "src"))
    assert "url(" not in text and "@import" not in text and "prefers-color-scheme" in text


def test_the_damaged_layer_leads_the_table_and_no_layer_is_left_out():
    text = Page(render({"a": full_report()})).text
    table = text[text.index("Most to blame") :]
    assert table.index("plain.7.mlp damaged") < table.index("plain.89") < table.index("plain.50")
    assert "The other 82" in table


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 0.0, 1e300, None])
def test_odd_numbers_give_no_odd_geometry(value):
    report = full_report(blocks=1)
    report.layers[0] |= {"error": value, "yardstick": value, "gain": value}
    report.breakdown["positions"][0]["kl_mean"] = report.metrics["kl_mean"] = value
    for name, length in Page(render({"a": report})).attributes:
        if name in ("y", "y1", "height") and length.endswith("%"):
            assert 0 <= float(length[:-1]) <= 100


def test_every_verb_that_reports_writes_a_page(command, model_of, checkpoint_of, tmp_path):
    (tmp_path / "recipe.yaml").write_text(
        f"checkpoint: {checkpoint_of()}\ntarget: [sm120, sm90]\nverify: {{static: true}}"
    )
    quick = ("--target", "sm120", "--kv-cache", "none")
    for arguments, wanted in [
        (("plan", model_of(), *quick), "Plan for"),
        (("quantize", model_of(), *quick, "--no-verify"), "vllm serve"),
        (("verify", checkpoint_of(), "--static"), "the model was not run"),
        (("repair", checkpoint_of(), *quick, "--no-verify", "-o", "mended"), "Repair"),
        (("run", "recipe.yaml"), "2 of 2 jobs passed"),
    ]:
        page = tmp_path / "new" / f"{arguments[0]}.html"
        assert command(*arguments, "--html", page).status == 0
        assert wanted in Page(page.read_text()).text


def test_a_real_report_gets_its_plots(command, checkpoint_of, tmp_path):
    quick = ("--samples", 1, "--seq-len", tiny.QUICK["seq_len"])
    result = command("verify", checkpoint_of(), *quick, "--json", "--html", "page.html")
    page = Page((tmp_path / "page.html").read_text())
    assert f"{json.loads(result.out)['metrics']['kl_mean']:.3g}" in page.text
    assert "svg" in page.tags and "model.layers.1" in page.text and "Generations" in page.text


def test_a_path_that_cannot_be_written_stops_before_the_work(command, model_of, tmp_path):
    result = command("quantize", model_of(), "--target", "sm120", "--html", "/dev/null/page.html")
    assert (result.status, "--html cannot write" in result.err) == (2, True)
    assert list(tmp_path.iterdir()) == []
