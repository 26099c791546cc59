"""`--score` without a model: the rows that it reads, the scorers, and the statistics."""

import io
import json
import math
from contextlib import redirect_stdout
from itertools import product

import pytest
from scoring import write_rows

from qconvert import QconvertError, options, thresholds
from qconvert.calibration.data.questions import read_questions
from qconvert.checks.accuracy.own_rows import accepted_answers
from qconvert.checks.accuracy.replies import after_thoughts
from qconvert.checks.accuracy.requests import Marked, Sheet
from qconvert.checks.accuracy.results import check_drop, check_task, task_of, ungated
from qconvert.checks.accuracy.scorers import SCORERS
from qconvert.checks.accuracy.tally import paired_interval, rows_to_rule_out, tally
from qconvert.reports import github, html, junit, terminal
from qconvert.reports.accuracy.lines import exchange_lines
from qconvert.reports.report import Report
from qconvert.reports.summary import JobResult, Summary

# By scorer: an answer, the replies that are right, and those that are wrong.
CASES = {
    "exact": [
        ("New York", [" new  york. ", "**New York**", '"New York."'], ["New York City", ""]),
        ("東京", ["東京。"], ["東京都"]),
        (4.0, ["4", "4."], ["42", "4.5"]),
        (0, ["0"], [""]),
        (False, ["False", "false."], ["0"]),
        ("...", ["..."], [""]),
    ],
    "contains": [
        (
            4,
            ["It is 4.", "(4)", "3-4", "是4个"],
            ["42", "3.4", "4.5", "4,000", "-4", "1/4", "H4", ".4"],
        ),
        ("Paris", ["It's PARIS!", "_Paris_", "Paris's", "首都是Paris。"], ["Parisian", "comparis"]),
        ("北京", ["首都是北京市"], ["南京"]),
        ("서울", ["서울입니다"], ["부산"]),
        ("мир", ["Это МИР."], ["мирный"]),
        ("भारत", ["यह भारत है"], ["भारती"]),
        ("café", ["cafe\u0301 it is"], ["cafe", "cafés"]),
        ('" "', ['Type " ".'], ["Type it."]),
        ("C++", ["Use C++."], ["Use C."]),
        ("A", ["A) yes", "It is A."], ["It is a dog: B"]),
        ("it's", ["it\u2019s"], ["its"]),
    ],
    "number": [
        ("1,234.5", ["$1234.50.", "1\u202f234.5", r"1{,}234.5"], ["234.5", "1234.5 or 7", "none"]),
        (-5, ["\u22125", "-$5", "$-5", "x = -5"], ["5", "10-5", "- 5", "10 - 5"]),
        (0.5, ["1/2", "50%", ".5", r"\frac{1}{2}", "½", "5e-1"], ["2", "5%", "1/0"]),
        ("50%", ["50", "0.5", "50 percent"], ["0.5%", "5"]),
        (1.5, ["1 1/2", "1½", "3/2"], ["11/2"]),
        (0, ["0", "0.0"], ["", "10"]),
        (0.1, ["0.10"], ["0.11"]),
        (3, ["1,2,3", "3 m² of H2O", "3 cm^2", "共3个"], ["3,000", "9" * 5000]),
        (10**12, ["1,000,000,000,000"], ["1,000,000,000,001"]),
        (
            "6 * 7 = 42 of 50\n#### 42",
            ["#### 42\nFor 3 more", r"\boxed{\text{42}} in 2 steps", "#### Step 1\nIt is 42"],
            [r"42, or \boxed{41}", "#### 41\n42"],
        ),
    ],
    "json": [
        (
            {"a": True, "b": [1, None]},
            ['{"b": [1.0, null], "a": true}', 'So:\n```json\n{"a":true,"b":[1,null]}\n```\nOK [1]'],
            ['{"a": 1, "b": [1, null]}', '{"a": true, "b": [null, 1]}', '{"a": true}', "[" * 1100],
        ),
        ('{"a": "}"}', ['It is {"a": "}"}, see [2].'], ['{"x": {"a": "}"}}', "{'a': '}'}"]),
        ("{'a': None}", ['{"a": null}'], ["{}"]),
        ([], ["[]"], ["{}", ""]),
        (False, ["false"], ["0"]),
    ],
}
USER, REPLY = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "SECRET"}


@pytest.mark.parametrize("name", CASES)
def test_a_scorer_tells_right_from_wrong(name):
    read, matches = SCORERS[name]
    for answer, right, wrong in CASES[name]:
        assert [x for x in (*right, *wrong) if matches(x, read(answer))] == right, answer


def test_the_option_offers_each_scorer():
    assert options.VerifyOptions.declared()["score"].choices == tuple(SCORERS)


def test_thoughts_are_no_answer():
    assert after_thoughts("<think>Rome?</think> Paris") == " Paris"
    assert after_thoughts("Rome?</think>Paris", "<think>\n") == "Paris"
    assert after_thoughts("<think>Paris, or") == after_thoughts("Paris, or", "<think>\n") == ""
    assert after_thoughts("Paris", "<think>\n\n</think>\n\n") == "Paris"
    assert after_thoughts("<|channel|>analysis<|message|>a<|channel|>final<|message|>b") == "b"


@pytest.mark.parametrize(
    ("row", "named", "asked"),
    [
        ({"prompt": "Why?", "answer": "SECRET"}, None, "Why?"),
        ({"Question": "Why?", " ANSWER": "SECRET", "solution": "So it is SECRET."}, None, "Why?"),
        ({"text": "Why?", "Ground Truth": "SECRET"}, None, "Why?"),
        ({"messages": [USER, REPLY]}, None, "Why?"),
        ([USER, REPLY], None, "Why?"),
        ({"messages": [USER, REPLY]}, "messages", "Why?"),
        (
            {"messages": [USER, REPLY | {"content": "It is SECRET"}], "answer": "SECRET"},
            None,
            "Why?",
        ),
        ({"messages": [USER], "answer": "SECRET", "text": "Why? SECRET"}, None, "Why?"),
        ({"input": [USER], "ideal": "SECRET"}, None, "Why?"),
        ({"question": "Why?", "text": "It rains.", "answer": "SECRET"}, None, "Why?\n\nIt rains."),
        ({"instruction": "Why?", "text": "# Why? # SECRET", "answer": "SECRET"}, None, "Why?"),
        ({"q": "Why?", "a": "SECRET"}, "q,a", "Why?"),
        ({"q": "Why?", "gold": "SECRET", "answer": "other"}, "q,gold", "Why?"),
        ({"q": "Why?", "answer": "SECRET"}, "answer,q", "Why?"),
        ({"a": "Hm", "b": "Why?", "answer": "SECRET"}, "a,b", "Hm\n\nWhy?"),
        ({"summary": "Why?", "label": "SECRET"}, "summary,label", "Why?"),
        ({"x": {"q": "Why?"}, "answers": {"text": "SECRET"}}, "x.q,answers.text", "Why?"),
    ],
)
def test_the_answer_stays_out_of_the_prompt(row, named, asked, tmp_path):
    (question,) = read_questions(write_rows(tmp_path / "a.jsonl", [row]), None, named)
    assert [(x["role"], x["content"]) for x in question.prompt.messages] == [("user", asked)]
    assert question.answer == "SECRET"


@pytest.mark.parametrize(
    ("row", "scorer", "said"),
    [
        ({"prompt": "Why?"}, "exact", "line 2 has no answer, only prompt"),
        ({"prompt": "Why?", "response": "So."}, "exact", "line 2 has no answer"),
        ({"messages": [USER]}, "exact", "line 2 has no answer"),
        ({"messages": [USER, REPLY], "answer": None}, "exact", "line 2 has no answer"),
        ({"prompt": "Why?", "answer": " "}, "contains", "line 2 has no answer"),
        ({"prompt": "Why?", "answer": math.nan}, "number", "line 2 has no answer"),
        ({"prompt": "Why?", "answer": ["", None]}, "contains", "line 2 has no answer"),
        ("Why?", "exact", "line 2 has no answer"),
        ({"prompt": "", "answer": 1}, "exact", "line 2 has an answer, but no question"),
        ({"prompt": "Why?", "answer": {"a": 1}}, "exact", "line 2 is not a text"),
        ({"prompt": "Why?", "answer": "3,5"}, "number", "line 2 is not one number.*: 3,5"),
        ({"prompt": "Why?", "answer": "0,125"}, "number", "line 2 is not one number"),
        ({"prompt": "Why?", "answer": "#DIV/0!"}, "number", "line 2 has no answer, only #DIV"),
        ({"prompt": "Why?", "answer": "(5)"}, "number", "line 2 is not one number"),
        ({"prompt": "Why?", "answer": True}, "number", "line 2 is not one number"),
        ({"prompt": "Why?", "answer": "Paris"}, "json", "line 2 is not JSON"),
    ],
)
def test_a_row_that_cannot_be_scored_is_refused_by_its_line(row, scorer, said, tmp_path):
    file = write_rows(tmp_path / "a.jsonl", [{"prompt": "Hm?", "answer": 0}, row])
    with pytest.raises(QconvertError, match=said):
        accepted_answers(read_questions(file, None), scorer)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "a.csv",
            '\ufeffMy test;\r\n;\r\nQuestion;Answer\r\nWhy?;0\r\n ; \r\nHow?;"[""a"", ""b""]"\r\n',
        ),
        ("a.tsv", "prompt\tanswer\nWhy?\t0\nHow?\t['a' 'b']\n"),
        ("a.json", '[{"prompt": "Why?", "answer": 0}, {"prompt": "How?", "answer": ["a", "b"]}]'),
    ],
)
def test_files_are_read_as_people_save_them(name, content, tmp_path):
    (file := tmp_path / name).write_text(content, "utf-8")
    questions = read_questions(tmp_path, None)
    assert [x.prompt.plain_text for x in questions] == ["Why?", "How?"]
    assert accepted_answers(questions, "exact") == [["0"], ["a", "b"]]
    assert len(read_questions(file, 1)) == 1


def test_a_table_and_a_hub_data_sets_held_out_rows_are_read(tmp_path, monkeypatch):
    import datasets

    test = datasets.Dataset.from_list([{"question": "Why?", "answer": [1, 2]}])
    test.to_parquet(tmp_path / "a.parquet")
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: {"train": [], "test": test})
    for source in (tmp_path / "a.parquet", "someone/questions"):
        assert accepted_answers(read_questions(source, None), "exact") == [["1", "2"]]


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"score": "exact"}, "--score needs --data"),
        ({"max_drop": 0}, "--max-drop needs --score or --tasks"),
        ({"tasks": "a", "max_drop": 1}, "--max-drop cannot be 1 .*0.01, or 1%"),
        ({"tasks": "a", "max_drop": "nan"}, "--max-drop cannot be"),
        ({"tasks": "a", "max_drop": 0, "no_reference": True}, "--no-reference cannot be used"),
        ({"tasks": "a", "max_drop": 0, "static": True, "serve": True}, "--static cannot be used"),
        ({"tasks": "a", "static": True}, "--tasks cannot be used with --static"),
    ],
)
def test_a_gate_is_never_dropped_in_silence(given, said):
    with pytest.raises(QconvertError, match=said):
        options.VerifyOptions("a/b", **given)


def test_a_percentage_is_a_fraction():
    made = options.VerifyOptions("a/b", tasks=["a", "b"], max_drop="1 %")
    assert (made.max_drop, made.tasks) == (0.01, "a,b")


def test_the_interval_solves_the_score_equation():
    z = 1.959964
    assert paired_interval(0, 0, 100) == pytest.approx(
        (-(z**2) / (100 + z**2), z**2 / (100 + z**2))
    )
    assert paired_interval(5, 0, 5)[0] == -1 and paired_interval(0, 5, 5)[1] == 1
    wald = z * math.sqrt((0.3 - 0.1**2) / 10**6)  # which it nears for many rows
    expected = pytest.approx((-0.1 - wald, -0.1 + wald), abs=1e-5)
    assert paired_interval(200_000, 100_000, 10**6) == expected


@pytest.mark.parametrize(("loses", "gains"), [(0.02, 0), (0.1, 0.02), (0.2, 0.2)])
def test_the_interval_covers_the_truth_with_few_rows(loses, gains):
    rows, covered = 25, 0
    for lost, gained in (x for x in product(range(rows + 1), repeat=2) if sum(x) <= rows):
        low, high = paired_interval(lost, gained, rows)
        ways = math.comb(rows, lost) * math.comb(rows - lost, gained)
        chance = ways * loses**lost * gains**gained * (1 - loses - gains) ** (rows - lost - gained)
        covered += chance * (low <= gains - loses <= high)
    assert covered > thresholds.ACCURACY_CONFIDENCE - 0.015


def test_it_says_how_many_rows_would_tell():
    few, enough = (tally("1" * rows, "1" * rows) for rows in (380, 381))
    assert (few["too_few_rows"], few["rows_needed"], enough["too_few_rows"]) == (True, 390, False)
    assert not tally("0" * 20, "1" * 20)["too_few_rows"]
    needed = rows_to_rule_out(0.05, 2, 1, 50)
    assert -paired_interval(needed / 25, needed / 50, needed)[0] <= 0.05
    assert rows_to_rule_out(0, 0, 0, 50) is None


def task_with(right, reference_right, text="a", cut=()):
    def sheet(marks):
        rows = [
            Marked(f"line {at}", text, text, text, x == "1", at in cut)
            for at, x in enumerate(marks)
        ]
        return [Sheet("data", "exact", rows)]

    return task_of(sheet(right), sheet(reference_right), "runtime")


def test_the_gate_is_on_the_measured_fall():
    task = task_with("0" * 8 + "1" * 92, "0" + "1" * 99)

    def codes(limit):
        return [(x.code, x.severity) for x in check_drop(task, limit)]

    assert codes(0.069) == [("accuracy-below-limit", "error")]
    assert codes(0.07) == [("accuracy-too-few-rows", "warning")]
    assert codes(0.15) == []


def test_what_weakens_a_score_is_said():
    def codes(*marks, **more):
        return [(x.code, x.severity) for x in check_task(task_with(*marks, **more))]

    assert codes("01", "11") == []
    assert codes("00", "00") == [("accuracy-reference-zero", "warning")]
    assert codes("01", "11", cut=[1]) == [("accuracy-replies-cut", "note")]
    assert codes("01", "11", cut=[0]) == [("accuracy-replies-cut", "warning")]


def test_a_gate_that_could_not_fail_is_not_met():
    assert ungated(task_with("01", "01")) == []
    (line,) = ungated(task_with("00", "00"))
    assert line.endswith("the reference gets no row right")


def test_a_reply_is_shown_where_no_row_is_right():
    assert next(exchange_lines(task_with("00", "00"), False)) == "wrong: line 0: a"
    assert list(exchange_lines(task_with("01", "01"), False)) == []


def test_every_form_has_the_accuracy_and_keeps_rows_as_text(capsys):
    text = "[red]x[/red] <b>y</b> \x1b[2J"
    assert "\u202e" not in "".join(exchange_lines(task_with("0", "1", "\u202eon"), False))
    report = Report(task=task_with("0011", "1101", text))
    terminal.print_report(report)
    shown = capsys.readouterr().out
    assert "50.0% of 4 rows by exact, and the original 75.0%" in shown and "too few rows" in shown
    assert "2 lost, 1 gained: -25.0 points" in shown and "\x1b" not in shown
    assert r"| [red]x[/red] <b>y</b> \x1b[2J | [red]x[/red] <b>y</b> \x1b[2J" in shown
    page = html.render({"a": report, "b": Report()})
    assert page.count("&lt;b&gt;y&lt;/b&gt;") == 12 and "<b>y" not in page and "\x1b" not in page
    summary = github.summary_markdown(Summary([JobResult("a", "a", report, 1)]))
    assert "| 50.0% (-25.0) |" in summary and "2 lost, 1 gained" in summary
    assert b"2 lost, 1 gained" in junit.junit_xml({"a": report})
    assert json.loads(json.dumps(report.to_dict()))["task"]["right"] == "0011"


def test_a_reply_that_the_terminal_cannot_show_does_not_cost_the_report(monkeypatch, command):
    report, written = Report("pass", task=task_with("0", "1", "東京")), io.BytesIO()
    monkeypatch.setattr("qconvert.verify", lambda **_: report)
    with redirect_stdout(io.TextIOWrapper(written, "latin-1", write_through=True)):
        assert command("verify", "anywhere").status == 0
        assert rb"answer: \u6771\u4eac" in written.getvalue()
