"""Data as its users save it: each row arrives whole, or is refused by its line and its keys."""

import gzip
import json
import os
import subprocess
import sys
import time
import zipfile

import datasets
import pandas
import pytest

from qconvert import QconvertError
from qconvert.calibration.data.rows import Row, rows_digest
from qconvert.calibration.data.sources import calibration_rows, default_evaluation_rows, read_rows


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


S, Q, A = turn("system", "S"), turn("user", "Q"), turn("assistant", "A")
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "sky", "parameters": SCHEMA}}
CALL = {"id": "c1", "type": "function", "function": {"name": "sky", "arguments": {"city": "Oslo"}}}
RESULT = turn("tool", "Rain", tool_call_id="c1")
COMPLETION = {"id": "x", "choices": [{"index": 0, "message": A | {"refusal": None}}], "usage": {}}
CLAUDE = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "A"}]}
SENTENCE = "this holds rather more than a few words"


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def read(tmp_path):
    def read(content, name="a.jsonl", columns=None):
        (tmp_path / name).write_text(content if isinstance(content, str) else lines(content))
        return read_rows(tmp_path / name, 9, columns)

    return read


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": [{"role": "user", "text": "Q"}, {"role": "bot", "text": "A"}]}, [Q, A]),
        ({"system": "S", "messages": [Q], "response": "A"}, [S, Q, A]),
        ({"system": "S", "messages": [S, Q, A], "prompt": "Q", "response": "A"}, [S, Q, A]),
        ({"system": "T", "messages": [S, Q]}, [turn("system", "T\n\nS"), Q]),
        ({"messages": [Q, A], "context": "C"}, [turn("user", "Q\n\nC"), A]),
        ({"query": "Q", "response": "A", "id": 3}, [Q, A]),
        ({"System Prompt": "S", "user": "Q", "assistant": "A"}, [S, Q, A]),
        ({"messages": [Q, A], "user": "account-7"}, [Q, A]),
        ({"problem": "Q", "solution": "so A", "answer": "A"}, [Q, turn("assistant", "so A")]),
        ({"question": "Q", "solution": "B", "answer": 7}, [Q, turn("assistant", "B\n\n7")]),
        (
            {"title": "T", "context": "C", "question": "Q"}
            | {"answers": {"text": ["A", "A"], "answer_start": [1, 1]}},
            [turn("user", "Q\n\nC"), A],
        ),
        ({"question": "Q", "choices": ["x", "y"], "answer": "A"}, [turn("user", "Q\n\nx\ny"), A]),
        ({"question": "Q", "solution": "14", "answer": "4"}, [Q, turn("assistant", "14\n\n4")]),
        ({"prompt": "Q", "model_response": "A", "response_time": "1 s"}, [Q, A]),
        ({"messages": [Q], "text": "A"}, [Q, A]),
        ({"messages": [Q, A], "text": f"{SENTENCE} <user>Q<assistant>A"}, [Q, A]),
        ({"prompt": [Q, A, Q], "completion": [A]}, [Q, A, Q, A]),
        ({"prompt": "Q", "history": [["Q", "A"]], "response": "A"}, [Q, A, Q, A]),
        ({"conversations": [Q], "chosen": {"from": "gpt", "value": "A"}}, [Q, A]),
        ({"text": "Q", "response": "A"}, [Q, A]),
        ({"prompt": "Q", "text": "A"}, [Q, A]),
        ({"input": "Q", "output": {"age": 3}}, [Q, turn("assistant", '{"age": 3}')]),
        (
            {"instruction": "R", "output": "B", "history": [["Q", "A"]]},
            [Q, A, turn("user", "R"), turn("assistant", "B")],
        ),
        ({"prompt": "Q", "chosen": "A", "rejected": SENTENCE}, [Q, A]),
        ({"prompt": "Q", "chosen": [Q, A], "rejected": [Q, turn("assistant", SENTENCE)]}, [Q, A]),
        ({"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": []}, [Q, A]),
        ({"custom_id": "1", "url": "/v1/chat", "body": {"model": "m", "messages": [S, Q]}}, [S, Q]),
        (
            {
                "custom_id": "1",
                "params": {"system": [{"type": "text", "text": "S"}], "messages": [Q]},
            },
            [S, Q],
        ),
        ({"request": {"messages": [Q]}, "response": COMPLETION}, [Q, A]),
        ({"request": json.dumps({"messages": [Q]}), "response": json.dumps(COMPLETION)}, [Q, A]),
        ({"messages": [Q], **COMPLETION}, [Q, A]),
        ({"request": {"system": "S", "messages": [Q]}, "response": CLAUDE}, [S, Q, A]),
        ({"instructions": "S", "input": "Q", "text": {"format": {"type": "text"}}}, [S, Q]),
        (
            {"systemInstruction": {"parts": [{"text": "S"}]}}
            | {
                "contents": [
                    {"role": x, "parts": [{"text": y}]} for x, y in (("user", "Q"), ("model", "A"))
                ]
            },
            [S, Q, A],
        ),
        ({"conversations": {"from": ["human", "gpt"], "value": ["Q", "A"]}}, [Q, A]),
        ({"conversation": [{"human": "Q", "assistant": "A"}]}, [Q, A]),
        (
            {
                "messages": [
                    {"type": "human", "data": {"content": "Q"}},
                    {"type": "ai", "content": "A"},
                ]
            },
            [Q, A],
        ),
        ([Q, A], [Q, A]),
        ({"conversations": ["Q", "A", "Q"], "source": "lima"}, [Q, A, Q]),
        ({"input_text": "Q", "target_text": "A"}, [Q, A]),
        ({"prompt": "Q", "raw_response": "A"}, [Q, A]),
        ({"message": "Q", "reply": "A"}, [Q, A]),
        ({"item": {"question": "Q", "answer": "A"}}, [Q, A]),
        ({"recordId": "1", "modelInput": {"system": "S", "messages": [Q]}}, [S, Q]),
        ({"query": "Q", "context": "C", "bot": "A"}, [turn("user", "C\n\nQ"), A]),
        ({"question": "Q", "options": {"A": "x"}}, [turn("user", 'Q\n\n{"A": "x"}')]),
        ({"prompt": "Q", "input": float("nan"), "response": "A"}, [Q, A]),
        # Settings under the names of parts
        ({"input": [Q], "output": "A", "reasoning": "on"}, [Q, A]),
        ({"messages": [Q, A], "thinking": True, "bot": "help-v2", "request": "r_1"}, [Q, A]),
        ({"prompt": "Q", "options": {"temperature": 0.2}, "response": "A"}, [Q, A]),
    ],
)
def test_a_conversation_is_read_whole(read, record, expected):
    assert read(record) == [Row(messages=tuple(expected))]


@pytest.mark.parametrize(
    "record",
    [
        {"content": "A", "url": "https://example.invalid", "title": SENTENCE},
        {"text": "A", "label": "good", "target": 1},
        {"chosen": "A", "rejected": SENTENCE},
        {"custom_id": "1", "response": {"status_code": 200, "body": COMPLETION}, "error": None},
        {"custom_id": "1", "result": {"type": "succeeded", "message": CLAUDE}},
    ],
)
def test_a_text_or_a_lone_reply(read, record):
    failed = {"custom_id": "0", "response": None, "error": {"message": SENTENCE}}
    assert read(lines(failed, record)) == [Row("A")]


DATE = "Wed Oct 10 20:19:24 +0000 2018"
ABOUT = dict.fromkeys(("description", "headline", "abstract", "intent", "location"), SENTENCE)


def test_what_tells_of_a_whole_row_is_left_beside_it(read):
    """Release 0.2 read these so."""
    text = "The committee met on Tuesday, and did not agree."
    beside = ABOUT | {"created_at": DATE, "query": "NO_QUERY", "bot": False, "html": text * 9}
    assert read(lines({"text": " "} | ABOUT, {"text": text} | beside)) == [Row(text)]
    messages = Q | {"created_at": DATE, "state": SENTENCE}, turn("assistant", text)
    record = {"messages": messages, "generations": [text, SENTENCE * 9]} | ABOUT
    assert read(record) == [Row(messages=messages)]
    assert read({"prompt": "Q", "response": "A", "description": SENTENCE}) == [Row(messages=(Q, A))]


@pytest.mark.parametrize(
    "table",
    [
        "id,type,body\n1,text,Hello\n2,question,{}\n",
        "ref,medium,body\na,text,Hello\nb,question,{}\n",
        "review,stars\nHello,5\n{},1\n",
        "Description,My export\ntext,rater\nHello,Ann\n{},Bo\n",
        "Exported by,Ann\ntext,rater\nHello,Ann\n{},Bo\n",
    ],
)
def test_a_table_s_one_column_of_text(read, table):
    assert read(table.format(SENTENCE), "a.csv") == [Row("Hello"), Row(SENTENCE)]


def test_exports_of_chatgpt_and_claude(read):
    def node(parent, role, text):
        content = {"content_type": "text", "parts": [text]}
        return {"parent": parent, "message": {"author": {"role": role}, "content": content}}

    nodes = {"r": {"parent": None, "message": None}, "s": node("r", "system", "")}
    nodes |= {"a": node("q", "assistant", "A"), "edited": node("s", "user", "no")}
    nodes |= {"q": node("s", "user", "Q")}
    export = [{"title": SENTENCE, "mapping": nodes, "current_node": "a"}]
    assert read(export, "conversations.json") == [Row(messages=(Q, A))]
    said = [
        {"sender": "human", "text": "Q", "attachments": [{"extracted_content": "C"}]},
        {"sender": "assistant", "text": SENTENCE, "content": [{"type": "text", "text": SENTENCE}]},
    ]
    (row,) = read([{"name": SENTENCE, "chat_messages": said}], "conversations.json")
    found = [turn(x["role"], x["content"]) for x in row.messages]
    assert found == [turn("user", "C\n\nQ"), turn("assistant", SENTENCE)]


def test_messages_in_a_csv_as_numpy_prints_them(tmp_path):
    hard = turn("user", "it's ['a' 'b'], array(1, dtype=int) \"{\" \\")
    records = [{"messages": [hard, turn("assistant", "", tool_calls=[CALL, CALL]), A]}]
    datasets.Dataset.from_list(records).to_csv(tmp_path / "a.csv")
    assert "array([" in (tmp_path / "a.csv").read_text()
    assert read_rows(tmp_path / "a.csv", 9) == [Row(messages=tuple(records[0]["messages"]))]


def test_more_ways_to_save_a_table(tmp_path, read):
    frame = pandas.DataFrame({"id": [1, 2], "text": ["Q", "A"]}, index=["one", "two"])
    expected = [Row("Q"), Row("A")]
    assert read(frame.to_json(), "a.json") == expected
    assert read({"test": ["T"], "train": ["Q", "A"]}, "a.json") == expected
    assert read({"body": "Q", "tags": ["x", "y"]}) == [Row("Q")]
    (folder := tmp_path / "folder").mkdir()
    frame.to_feather(folder / "license.feather")
    for name in ("DATASHEET.md", "croissant.json", "README.zh-CN.md"):
        (folder / name).write_text("About the data")
    assert read_rows(folder, 9) == expected


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_an_archive_of_several_files_is_refused(tmp_path, kind):
    with zipfile.ZipFile(path := tmp_path / f"a.{kind}.zip", "w") as archive:
        for split in ("test", "train"):
            archive.writestr(f"{split}.{kind}", '"text"\n"a"\n')
    with pytest.raises(QconvertError, match=f"2 entries: test.{kind}, train.{kind}"):
        read_rows(path, 9)


def test_a_long_cell_is_searched_in_linear_time(read):
    start = time.process_time()
    assert read({"text": "a" * 4_000_000, "prompt": "a" * 100})
    assert time.process_time() - start < 5


def test_every_api_s_tool_use_gives_the_same_row(read):
    expected = (Q, turn("assistant", "", tool_calls=[CALL]), RESULT, A)
    use = {"type": "tool_use", "id": "c1", "name": "sky", "input": {"city": "Oslo"}}
    result = {
        "type": "tool_result",
        "tool_use_id": "c1",
        "content": [{"type": "text", "text": "Rain"}],
    }
    records = [
        {"messages": [Q, turn("assistant", None, tool_calls=[CALL]), RESULT, A], "tools": [TOOL]},
        {"messages": [Q, turn("assistant", [use]), turn("user", [result]), A]}
        | {"tools": [{"name": "sky", "input_schema": SCHEMA}]},
        {"tools": [{"type": "function", **TOOL["function"]}]}
        | {
            "input": [
                Q,
                {"type": "function_call", "call_id": "c1", **CALL["function"]},
                {"type": "function_call_output", "call_id": "c1", "output": "Rain"},
                A,
            ]
        },
    ]
    assert read(lines(*records)) == [Row(messages=expected, tools=[TOOL])] * 3


@pytest.mark.parametrize(
    ("content", "name", "columns", "cause"),
    [
        (
            {"question": "Q", "gold": "it is four"},
            "a.jsonl",
            None,
            "line 1 has text in `gold`.*question, gold",
        ),
        ({"text": "A", "extra": {"more": SENTENCE}}, "a.jsonl", None, "line 1 has text in `extra`"),
        ({"messages": [{"role": "user", "msg": "Q"}]}, "a.jsonl", None, "line 1 .*keys role, msg"),
        ({"messages": [turn("user", [{"type": "video"}])]}, "a.jsonl", None, "line 1 .*keys type"),
        ({"source": SENTENCE, "target": "un deux trois"}, "a.jsonl", None, "text in `source`"),
        (lines(*[{"id": 1, "data": ["Q", "A"]}] * 2), "a.jsonl", None, "line 1 .* id, data"),
        ('id,memo,notes\n1,"a\ncode\nb",\n2,text,\n', "a.csv", None, "line 1 has id, memo, notes"),
        ('text\n"a"b\n', "a.csv", None, "line 2 is not valid CSV"),
        ({"user": "Ann", "memo": "Q"}, "a.jsonl", None, "only the columns user, memo"),
        ("id,type,memo\na,text,Hi\nb,question,Why\n", "a.csv", None, "line 1 has id, type, memo"),
        (f"1,text,{SENTENCE}\n2,text,{SENTENCE}\n", "a.csv", None, "no header"),
        ({"text": SENTENCE, "body": "so " + SENTENCE}, "a.jsonl", None, "text in `body`"),
        ({"messages": [Q, A], "retrieved_docs": [SENTENCE]}, "a.jsonl", None, "`retrieved_docs`"),
        ({"messages": [Q | {"context": SENTENCE}]}, "a.jsonl", None, "keys role, content, context"),
        ({"input": "Q", "output": "A", "task_description": SENTENCE}, "a.jsonl", None, "`task_"),
        ({"abstract": SENTENCE, "description": SENTENCE}, "a.jsonl", None, "abstract, description"),
        ('text\n"a\nb"\nc\nd\n"e"f\n', "a.csv", None, "line 6 is not valid CSV"),
        (f"text,text\nA,{SENTENCE}\n", "a.csv", None, "line 2 has text in"),
        ('[\n{"text": "a"},\n{"text" "b"}\n]', "a.json", None, "line 3 is not valid JSON"),
        ("plain", "a.jsonl.gz", None, "cannot be read"),
        ({"a": "Q", "b": "A"}, "a.jsonl", "a,c", "line 1 has no column c, only a, b"),
        ({"a": "Q"}, "a.jsonl", "a,,b", "--columns cannot be"),
        ("plain", "a.txt", "a", "has no column a"),
    ],
)
def test_a_refusal_names_the_line_and_the_keys(read, content, name, columns, cause):
    with pytest.raises(QconvertError, match=cause):
        read(content, name, columns)


def test_columns_are_taken_in_order(read):
    table = "Export\nid,type,body,Head\n1,text,Hello,H\n2,question,Why,\n"
    assert read(table, "a.csv", "head, body") == [Row("H\n\nHello"), Row("Why")]
    record = {"question": "Q", "gold": "A", "log": {"turns": [Q, A]}, "text": SENTENCE}
    for columns in (["question", "gold"], "log.turns"):
        assert read(record, columns=columns) == [Row(messages=(Q, A))]


def test_cells_arrive_as_written(read):
    cells = ["007", "1.50", "NA", "null", "2024-01-02", "TRUE", "1e3"]
    expected = [Row(messages=(Q, turn("assistant", cell))) for cell in cells]
    assert read("prompt,answer\n" + "".join(f"Q,{x}\n" for x in cells), "a [1].csv") == expected
    assert read(lines(*({"prompt": "Q", "answer": x} for x in cells))) == expected
    assert read('text\r\n"a\r\nb"\r\n', "a.csv") == [Row("a\nb")]
    assert read('id\ttext\n1\t"Yes" he said\n', "a.tsv") == [Row('"Yes" he said')]
    assert read("Exported,today\nid,text\n1,a\nid,text\n2,b", "a.csv") == [Row("a"), Row("b")]


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst", "zip"])
@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_compressed_files(tmp_path, kind, suffix):
    import fsspec

    path = tmp_path / f"a.{kind}.{suffix}"
    with fsspec.open(path, "wb", compression="infer") as file:
        file.write(("\ufeff" + {"jsonl": '{"text": "Ça"}', "csv": "text\nÇa"}[kind]).encode())
    assert read_rows(path, 9) == [Row("Ça")]


@pytest.mark.parametrize(
    "orient", ["records", "columns", "index", "split", "table", "csv", "lists"]
)
def test_every_way_that_pandas_saves_a_table(read, orient):
    frame = pandas.DataFrame({"messages": [[Q], [Q, A]], "system": ["S", "S"]})
    if orient == "lists":
        frame = pandas.DataFrame({"system": ["S", "S"], "prompt": ["Q", "Q"], "reply": ["", "A"]})
        found = read(frame.to_dict("list"), "a.json")
    elif orient == "csv":
        found = read(frame.to_csv(), "a.csv")
    else:
        found = read(frame.to_json(orient=orient, indent=1), "a.json")
    assert found == [Row(messages=(S, Q)), Row(messages=(S, Q, A))]


def test_arrow_adds_nothing_to_tools_and_arguments(tmp_path, read):
    other = CALL | {"function": {"name": "sum", "arguments": {"terms": 2}}}
    tool = {"type": "function", "function": {"name": "sum", "description": "Adds"}}
    records = [
        {"messages": [Q, turn("assistant", "", tool_calls=[call])], "tools": [one]}
        for call, one in ((CALL, TOOL), (other, tool))
    ]
    expected = read(lines(*records))
    table = datasets.Dataset.from_list(records)
    table.to_parquet(tmp_path / "a.parquet")
    table.save_to_disk(tmp_path / "one")
    held_out = datasets.Dataset.from_dict({"text": ["held out"]})
    datasets.DatasetDict(test=held_out, train=table).save_to_disk(tmp_path / "both")
    (tmp_path / "both/train/cache-1.arrow").write_text("left by map")
    for name in ("a.parquet", "one", "both"):
        assert read_rows(tmp_path / name, 9) == expected
    as_json = datasets.List(datasets.Json())
    features = datasets.Features(messages=as_json, tools=as_json)
    datasets.Dataset.from_list(records, features).to_parquet(tmp_path / "b.parquet")
    assert read_rows(tmp_path / "b.parquet", 9) == expected


CARD = """---
configs:
- {config_name: other, data_files: other/*}
- config_name: main
  default: true
  data_files: [{split: test, path: main/a-*}, {split: train, path: main/b-*}]
---
"""


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            "data/test-00000-of-00001.jsonl data/train-00000-of-00001.jsonl.gz a.png LICENSE.md",
            [1],
        ),
        ("Test/a.jsonl Train/dev-a.jsonl Train/b.txt", [2, 1]),
        ("test.jsonl rows.jsonl", [1]),
        ("test.jsonl validation.jsonl", [1]),
        ("dev-guide.md intro.md training.txt", [0, 1, 2]),
        ("main/a-0.jsonl main/b-0.jsonl other/train.jsonl", [1]),
    ],
)
def test_a_folder_gives_its_training_split(tmp_path, files, expected):
    (tmp_path / "README.md").write_text(CARD if "main/" in files else "About the data")
    for number, name in enumerate(files.split()):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        content = (lines({"text": str(number)}) if ".jsonl" in name else str(number)).encode()
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    assert [int(row.text) for row in read_rows(tmp_path, 9)] == expected


def test_a_hub_data_set_with_no_default_subset_gives_its_first(monkeypatch):
    def load(name, subset=None, **_):
        if subset is None:
            raise ValueError("Config name is missing")
        return {"test": [{"text": "held out"}], "train": [{"text": subset}]}

    monkeypatch.setattr(datasets, "load_dataset", load)
    monkeypatch.setattr(datasets, "get_dataset_config_names", lambda *_, **__: ["main", "other"])
    assert read_rows("org/data", 9) == [Row("main")]


def test_a_readme_is_no_data(tmp_path):
    (tmp_path / "README.md").write_text("About the data")
    (tmp_path / "train.xlsx").write_text("")
    with pytest.raises(QconvertError, match=r"no data file, only README\.md, train\.xlsx"):
        read_rows(tmp_path, 9)


def test_local_data_is_read_offline_without_torch_and_leaves_no_copy(tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "a.csv.gz").write_bytes(gzip.compress("text\nÇa".encode()))
    (data / "b.jsonl.gz").write_bytes(gzip.compress('{"text": "Ça"}'.encode()))
    pandas.DataFrame({"text": ["Ça"]}).to_parquet(data / "c.parquet")
    code = (
        "import os, sys; from qconvert.calibration.data import sources;"
        "calls = 'socket.connect', 'socket.getaddrinfo';"
        "sys.addaudithook(lambda x, _: x in calls and os._exit(9));"
        "assert sources.calibration_rows(None, 9) and 'datasets' not in sys.modules;"
        "assert [x.text for x in sources.read_rows(sys.argv[1], 9)] == ['\\xc7a'] * 3;"
        "assert 'torch' not in sys.modules"
    )
    (home := tmp_path / "home").mkdir()
    settings = dict.fromkeys(("HF_HOME", "HF_DATASETS_CACHE", "TMPDIR"), str(home))
    settings |= {
        "LC_ALL": "C",
        "PYTHONUTF8": "0",
        "PYTHONCOERCECLOCALE": "0",
        "HF_HUB_OFFLINE": "0",
    }
    subprocess.run([sys.executable, "-c", code, data], check=True, env=os.environ | settings)
    assert not list(home.iterdir())


def test_a_process_that_ends_right_after_reading_parquet_does_not_abort(tmp_path):
    """Arrow's scanner did so in half of the runs."""
    pandas.DataFrame({"text": ["A row"] * 5000}).to_parquet(
        tmp_path / "a.parquet", row_group_size=100
    )
    code = """
import os, sys, datasets.features
from qconvert.calibration.data.sources import read_rows
for _ in range(10):
    if not os.fork():
        sys.exit(len(read_rows(sys.argv[1], 3)) != 3)
    assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.parquet"], check=True)


def test_rows_keep_the_digests_that_release_0_2_gave_them(read):
    records = [
        {"text": "A", "category": "notes", "title": "T"},
        {"messages": [turn("developer", "S"), Q | {"Name": "Ann"}, A | {"weight": 0}]},
        {"messages": [Q, turn("assistant", None, tool_calls=[CALL]), RESULT], "tools": [TOOL]},
        {"instruction": "Q", "context": "C", "response": 7, "system": "S"},
        {"instruction": "Q", "input": "", "output": "A", "text": "### Q\n### A"},
        {"prompt": "Q", "messages": [Q, A], "chosen": [Q, A], "rejected": [Q]},
    ]
    found = read(lines(*records)), calibration_rows(None, 48), default_evaluation_rows()
    assert [rows_digest(rows)[:16] for rows in found] == [
        "be2338655a3efb38",
        "223f733349201401",
        "f37da05081ee0945",
    ]
