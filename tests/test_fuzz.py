"""Whatever the files hold, the answer is a report or a QconvertError, and it comes soon.

QCONVERT_FUZZ=5000 runs that many examples of each test, and other ones each time.
"""

import json
import os
import shutil
import time
from contextlib import contextmanager, suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from test_files import INDEX, shard

import qconvert

EXAMPLES = int(os.environ.get("QCONVERT_FUZZ", 0))
fuzz = settings(
    max_examples=EXAMPLES or 40,
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
GONE = "<gone>"
ODD = [
    *(GONE, None, True, False, 0, -1, 1, 3, 1000, 2**31, 10**400, 0.5, 1e308, float("nan")),
    *("", "x", "re:(", "\0", "\ud800", "~nobody", "U8", "F16", "BF16", "I32", "F8_E4M3"),
    *([], [0], [[]], [None], ["x"], [1, 2, 3], [0, 2**40], {}, {"x": {}}, {"type": []}),
]
# Keys that the code reads, though the tiny models lack them.
KEYS = [
    *("text_config", "vision_config", "auto_map", "num_experts", "kv_lora_rank", "rope_scaling"),
    *("layer_types", "sliding_window", "num_nextn_predict_layers", "quantization_config"),
    *("n_shared_experts", "max_window_layers", "chat_template", "added_tokens_decoder", "repair"),
]
# Where, by a number that is cut to the places there are; a key to add there; and the new value.
EDITS = st.lists(
    st.tuples(
        st.integers(0, 9999), st.none() | st.none() | st.sampled_from(KEYS), st.sampled_from(ODD)
    ),
    min_size=1,
    max_size=2,
)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list) and key != "vocab":
            yield from places(value[key])


def mutated(text, edits):
    content = json.loads(text)
    for number, added, value in edits:
        known = list(places(content))
        if known:
            owner, key = known[number % len(known)]
            if value == GONE:
                del owner[key]
            else:
                owner[added if added and isinstance(owner, dict) else key] = json.loads(
                    json.dumps(value)
                )
    return json.dumps(content).encode()


@contextmanager
def replaced(path, change):
    before = path.read_bytes()
    path.write_bytes(change(before))
    try:
        yield
    finally:
        path.write_bytes(before)


def answers(folder, reference):
    start = time.process_time()
    with suppress(qconvert.QconvertError):
        json.dumps(qconvert.verify(folder, reference=reference, static=True).to_dict())
    with suppress(qconvert.QconvertError):
        json.dumps(qconvert.plan(folder, target="sm120", scheme="nvfp4", tp=2).to_dict())
    assert time.process_time() - start < 5


@pytest.fixture(scope="module")
def pair_of(tmp_path_factory, checkpoint_of, model_of, family_of):
    """A copy that may be changed, and its reference."""

    def make(kind):
        is_scheme = kind in ("nvfp4", "fp8-dynamic")
        folder = checkpoint_of(kind) if is_scheme else family_of(kind)
        copy = tmp_path_factory.getbasetemp() / f"fuzz-{kind}"
        if not copy.exists():
            shutil.copytree(folder, copy)
            if kind == "fp8-dynamic":
                shard(copy)
        return copy, model_of() if is_scheme else folder

    return make


@pytest.mark.parametrize(
    ("kind", "file"),
    [
        *((kind, "config.json") for kind in ("nvfp4", "gemma3", "deepseek_v3", "qwen3_5_moe")),
        *(("nvfp4", x) for x in ("qconvert.json", "generation_config.json", "tokenizer.json")),
        *(("gemma3", x) for x in ("tokenizer_config.json", "preprocessor_config.json")),
        ("fp8-dynamic", INDEX),
    ],
)
@fuzz
@given(edits=EDITS)
def test_any_json(pair_of, kind, file, edits):
    folder, reference = pair_of(kind)
    with replaced(folder / file, lambda text: mutated(text, edits)):
        answers(folder, reference)


def with_header(content, change):
    end = 8 + int.from_bytes(content[:8], "little")
    header = change(content[8:end])
    return len(header).to_bytes(8, "little") + header + content[end:]


@fuzz
@given(
    edits=EDITS, length=st.none() | st.integers(0, 2**64 - 1), cut=st.none() | st.integers(0, 9999)
)
def test_any_lie_in_a_header(pair_of, edits, length, cut):
    def change(content):
        content = with_header(content, lambda text: mutated(text, edits))
        return ((length.to_bytes(8, "little") + content[8:]) if length else content)[:cut]

    folder, reference = pair_of("nvfp4")
    with replaced(folder / "model.safetensors", change):
        answers(folder, reference)


NAMES = [
    "{}_packed",
    "{}.weight",
    "x.{}",
    "model.layers.999999.{}",
    "model.layers.0.mlp.experts.9999.{}",
]
WIDTHS = {"U8": 1, "I8": 1, "BOOL": 1, "F8_E4M3": 1, "F8_E5M2": 1, "BF16": 2, "F32": 4, "I32": 4}


@pytest.mark.parametrize("kind", ["nvfp4", "qwen3_5_moe"])
@fuzz
@given(
    number=st.integers(0, 9999),
    dtype=st.none() | st.sampled_from(list(WIDTHS)),
    lead=st.sampled_from([[], [1], [2], [1, 1], [2, 2, 1], [0], [0, 2**40]]),
    name=st.sampled_from(["{}"] * 5 + NAMES),
)
def test_any_tensor_in_a_valid_header(pair_of, kind, number, dtype, lead, name):
    """The same bytes under another name, type or shape; or none, with the bytes set aside."""

    def change(text):
        header = json.loads(text)
        names = sorted(header.keys() - {"__metadata__"})
        entry = header.pop(old := names[number % len(names)])
        start, end = entry["data_offsets"]
        if 0 in lead:
            header["aside"], entry = entry, entry | {"shape": lead, "data_offsets": [end, end]}
        else:
            entry["dtype"] = dtype or entry["dtype"]
            count = (end - start) // WIDTHS[entry["dtype"]]
            entry["shape"] = [*lead, count // 2 ** lead.count(2)] if lead or count > 1 else []
        return json.dumps(header | {name.format(old): entry}).encode()

    folder, reference = pair_of(kind)
    with replaced(folder / "model.safetensors", lambda content: with_header(content, change)):
        answers(folder, reference)
