import json

import pyarrow
import pyarrow.parquet
import pytest
import tiny

from qconvert import QconvertError
from qconvert.calibration.data import json_records
from qconvert.calibration.data.rows import Row
from qconvert.calibration.data.sources import calibration_rows, evaluation_rows, read_rows
from qconvert.calibration.tokens import tokenize
from qconvert.checkpoint.read import open_checkpoint

EXCHANGE = Row(
    messages=({"role": "user", "content": "Ça va, toi?"}, {"role": "assistant", "content": "Oui"})
)
MESSAGES = list(EXCHANGE.messages)
SHARE_GPT = [{"from": "human", "value": "Ça va, toi?"}, {"from": "gpt", "value": "Oui"}]
IN_PARTS = [{"role": "User", "content": [{"type": "text", "text": "Ça va, toi?"}]}, MESSAGES[1]]


def saved(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json.dumps({"messages": MESSAGES})),
        ("a.jsonl", "\ufeff\r\n" + json.dumps({"Messages": IN_PARTS, "id": 7}) + "\r\n\r\n{}\r\n"),
        ("a.JSONL", json.dumps({"conversations": SHARE_GPT})),
        ("a.jsonl", json.dumps({"prompt": MESSAGES[:1], "completion": MESSAGES[1:]})),
        ("a.json", json.dumps([{"instruction": "Ça va, toi?", "input": "", "output": "Oui"}])),
        ("a.json", json.dumps({"data": [{"question": "Ça va, toi?", "answer": "Oui"}]})),
        ("a.json", json.dumps({"messages": MESSAGES}) + "\n{}\n"),
        ("a.csv", 'prompt,response\n"Ça va, toi?",Oui\n'),
        ("a.csv", "\ufeffMy export, v2;;\r\n\r\n Prompt ;RESPONSE;\r\n;;\r\nÇa va, toi?;Oui;\r\n"),
        ("a.csv", 'Prompt\nprompt,response\n"Ça va, toi?",Oui\n'),
        ("a.csv", "sep=\t\nid\tprompt\tresponse\n1\tÇa va, toi?\tOui"),
        ("a.csv", 'messages\n"' + json.dumps(MESSAGES).replace('"', '""') + '"'),
    ],
)
def test_every_way_of_saving_a_conversation_gives_the_same_row(tmp_path, name, content):
    assert read_rows(saved(tmp_path, name, content), 5) == [EXCHANGE]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"text": "one, two"}\n{"text": null}\n"three"\nnever read'),
        ("a.json", '["one, two", " ", "three", "four"]'),
        ("a.csv", 'text\n"one, two"\n\nthree\nfour'),
        ("a.csv", "Text\none, two\nthree"),  # one column, from a spreadsheet that separates by ;
    ],
)
def test_the_first_rows_that_hold_text(tmp_path, name, content):
    assert read_rows(saved(tmp_path, name, content), 2) == [Row("one, two"), Row("three")]


def test_parquet_and_folders(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"messages": [MESSAGES]}), tmp_path / "a.parquet")
    saved(tmp_path, "b.txt", "a document\r\nof two lines\r\n")
    saved(tmp_path, "README.md", "about the data")
    saved(tmp_path, "._b.txt", b"\x00\x05\x16\x07\xff")
    assert read_rows(tmp_path, 9) == [EXCHANGE, Row("a document\nof two lines")]


def test_a_hub_data_set_is_streamed_from_its_training_split(tmp_path, monkeypatch):
    import datasets

    files = {
        "test": str(saved(tmp_path, "test.jsonl", '{"text": "held out"}')),
        "train_sft": str(saved(tmp_path, "train.jsonl", '{"text": "wanted"}')),
    }
    load = datasets.load_dataset

    def from_files(name, revision, streaming):
        assert (name, revision, streaming) == ("org/data", "v1", True)
        return load("json", data_files=files, streaming=True)

    monkeypatch.setattr(datasets, "load_dataset", from_files)
    assert read_rows("org/data@v1", 9) == [Row("wanted")]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2 is not valid JSON"),
        ("a.jsonl", "[" * 100_000, "line 1 is not valid JSON"),
        ("a.jsonl", '{"memo": "a"}', "line 1 has only the columns memo"),
        ("a.jsonl", '{"messages": [{"content": "a"}]}', "no role"),
        (
            "a.jsonl",
            '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}',
            "places for 1 image",
        ),
        ("a.jsonl", "\n\n", "holds no text"),
        ("a.txt", "text".encode("utf-16"), "not UTF-8"),
        ("a.csv", "a,b\n1,2", "no header"),
        ("a.csv", "prompt,response\none, two,three", "line 2 has more cells"),
        ("a.csv", 'prompt,response\n"open,three\nfour,five', "not valid CSV"),
        ("a.parquet", "text", "not a valid Parquet"),
        ("a.xlsx", "text", "not a kind of file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_data_names_the_cause(tmp_path, name, content, cause):
    with pytest.raises(QconvertError, match=cause):
        read_rows(saved(tmp_path, name, content), 9)


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(json_records, "MAX_JSON_CHARACTERS", 100)
    with pytest.raises(QconvertError, match="longer than 100"):
        read_rows(saved(tmp_path, "a.jsonl", json.dumps("a" * 200)), 1)


def rendered(model_of, rows, template=tiny.TEMPLATE, count=9, seq_len=99):
    tokenizer = tiny.make_tokenizer(template)
    return tokenizer.batch_decode(
        tokenize(rows, tokenizer, open_checkpoint(model_of()), count, seq_len)
    )


def test_conversations_go_through_the_template_and_text_does_not(model_of):
    expected = ["<s>[user]Ça va, toi?</s>[assistant]Oui</s>", "plain"]
    assert rendered(model_of, [EXCHANGE, Row("plain")]) == expected
    assert rendered(model_of, [EXCHANGE], template=None) == ["User: Ça va, toi?\n\nAssistant: Oui"]


def test_a_template_with_no_system_role(model_of):
    template = "{% if messages[0].role != 'user' %}{{ raise_exception('no') }}{% endif %}"
    row = Row(messages=({"role": "system", "content": "Be brief."}, MESSAGES[0]))
    assert rendered(model_of, [row], template + tiny.TEMPLATE) == [
        "<s>[user]Be brief.\n\nÇa va, toi?</s>"
    ]
    with pytest.raises(QconvertError, match="chat template refuses"):
        rendered(model_of, [Row(messages=(MESSAGES[1],))], template)


def test_rows_are_cut_and_a_lone_text_file_gives_consecutive_windows(model_of, tmp_path):
    assert rendered(model_of, [Row("abcdefghij")], seq_len=4) == ["abcd"]
    rows = read_rows(saved(tmp_path, "a.txt", "abcdefghijklmnop"), 3)
    assert rendered(model_of, rows, count=3, seq_len=4) == ["abcd", "efgh", "ijkl"]


def test_the_probes_share_no_passage_with_the_calibration_text():
    def passages(rows):
        texts = [x for row in rows for x in (row.text, *(m["content"] for m in row.messages))]
        words = [text.split() for text in texts]
        return {tuple(text[at : at + 12]) for text in words for at in range(len(text) - 11)}

    calibration, probes = passages(calibration_rows(None, 999)), passages(evaluation_rows(None, 99))
    assert calibration and probes
    assert not calibration & probes
