"""The generator of a release's rules, on made-up wheels, and the reader of what it writes."""

import json
import sys
import zipfile
from datetime import date
from importlib.util import find_spec
from pathlib import Path

import pytest

from qconvert.errors import QconvertError
from qconvert.servers.generated import FOLDER, Part, file_of, part, read_part
from qconvert.servers.versions import parse_server
from scripts.server_rules import store
from scripts.server_rules.__main__ import PARTS, main

REGISTRY = """
_TEXT = {"AcmeForCausalLM": ("acme", "AcmeForCausalLM"), %s}
_MULTIMODAL_MODELS = {}
_SPECULATIVE_DECODING_MODELS = {"EagleAcme": ("acme_eagle", "Eagle")}
_VLLM_MODELS = {**_TEXT, **_SPECULATIVE_DECODING_MODELS}
_PREVIOUSLY_SUPPORTED_MODELS = {"OldForCausalLM": "0.1.0"}
def falls_back(model): return model.is_backend_compatible()
"""
CONFIG = """
_CONFIG_REGISTRY = {"own": None}
def get_config(model, config_format):
    if config_format == "auto":
        config_format = "mistral" if file_or_path_exists(model, %r) else "hf"
"""
LOADER = """
def _prepare_weights(load_format):
    if load_format == "auto":
        load_format = "hf"
"""
PARSER = """
def _quantization_scheme_map_from_config(cls, config):
    group = config["config_groups"]["group_0"]
    if QuantizationArgs.model_validate(group["weights"]).strategy == "attn_head":
        raise ValueError
    return {"Linear": {}}
def is_activation_quantization_format(format): ...
"""
QUANTIZATION = "vllm/model_executor/layers/quantization"


def wheel(file, files):
    with zipfile.ZipFile(file, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return file


def metadata(name, version, *needs):
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {x}" for x in needs)]
    return {f"{name}-{version}.dist-info/METADATA": "\n".join(lines)}


def vllm(folder, version, transformers=">=4.1,<5", added="", preferred="params.json"):
    needs = (f"transformers{transformers}", "compressed-tensors==0.1", 'torch==1; extra == "x"')
    files = {
        "vllm/model_executor/models/registry.py": REGISTRY % added,
        "vllm/model_executor/models/acme_eagle.py": "get_draft_quant_config(config)",
        "vllm/model_executor/model_loader/default_loader.py": LOADER,
        "vllm/transformers_utils/config.py": CONFIG % preferred,
        f"{QUANTIZATION}/__init__.py": 'QuantizationMethods = Literal["fp8"]',
        f"{QUANTIZATION}/compressed_tensors/compressed_tensors.py": PARSER,
        f"{QUANTIZATION}/compressed_tensors/utils.py": PARSER,
    }
    return wheel(folder / f"vllm-{version}.whl", files | metadata("vllm", version, *needs))


@pytest.fixture
def generate(tmp_path, monkeypatch):
    """Gives the exit status. The libraries are in its cache already, so pip is never run."""
    (cache := tmp_path / "cache").mkdir()
    types = {"4.1.0": ["acme", "rigid"], "4.2.0": ["late"], "5.0.0": ["new", "own"]}
    known = []
    for version, added in types.items():
        known += added
        pairs = "".join(f'("{x}", "{x.title()}Config"),' for x in known)
        files = {
            "transformers/tokenization_utils_base.py": "",
            "transformers/models/auto/configuration_auto.py": pairs,
            "transformers/models/acme/configuration_acme.py": "class AcmeConfig: ...",
            "transformers/models/acme/modeling_acme.py": "_supports_attention_backend = True",
        }
        wheel(cache / f"transformers-{version}.whl", files)
    library = Path(find_spec("compressed_tensors").origin).parent
    needed = (x for y in ("quantization", "config", "utils") for x in library.glob(f"{y}/*.py"))
    files = {x.relative_to(library.parent).as_posix(): x.read_text() for x in needed}
    wheel(cache / "compressed-tensors-0.1.whl", files)
    for name, versions in (("transformers", ", ".join(types)), ("compressed-tensors", "0.1")):
        (cache / f"{name}-{date.today()}.txt").write_text(f"Available versions: {versions}\n")

    def run(*releases, only):
        options = ["--cache", cache, "--output", tmp_path, *(f"--only={x}" for x in only)]
        monkeypatch.setattr(sys, "argv", ["server_rules", *map(str, [*releases, *options])])
        return main()

    return run


def written(folder, name, server="vllm"):
    return store.stored(server, file_of(server, name, folder))


def test_each_part_reads_a_made_up_wheel(generate, tmp_path):
    parts = ["pins", "registry", "methods", "side_files", "model_types", "config_keys"]
    assert generate(vllm(tmp_path, "0.2.0"), only=parts) == 0
    found = {name: written(tmp_path, name)["0.2.0"] for name in parts}
    assert found["pins"] == {"transformers": "<5,>=4.1", "compressed-tensors": "==0.1"}
    assert found["registry"] == {
        "AcmeForCausalLM": {"class": "acme.AcmeForCausalLM"},
        "EagleAcme": {"class": "acme_eagle.Eagle", "is_quantized_draft": True},
        "OldForCausalLM": {"removed": "0.1.0"},
    }
    assert found["methods"] == {"fp8": True}
    beside = ("params.json beside one file", "params.json beside shards")
    assert found["side_files"] == dict.fromkeys(beside, "config")
    assert found["model_types"] == {
        "major versions": [4],
        "late": {"needs": "4.2", "has_no_fallback": True},
        "new": {"needs": "5.0", "is_lacking": True, "has_no_fallback": True},
        "own": {"has_no_fallback": True},
        "rigid": {"has_no_fallback": True},
    }
    assert "scale_dtype" in found["config_keys"].pop("takes only")
    refusals = ("reads one format", "refuses actorder group", "refuses strategy attn_head")
    assert found["config_keys"] == dict.fromkeys(refusals, True)


def test_a_pin_with_no_upper_bound_says_nothing_sure(generate, tmp_path):
    assert generate(vllm(tmp_path, "0.2.0", ">=4.1"), only=["model_types"]) == 0
    expected = {"major versions": [4, 5], "late": {"needs": "4.2"}, "new": {"needs": "5.0"}}
    assert written(tmp_path, "model_types")["0.2.0"] == expected


def test_a_release_is_merged_in_and_only_its_changes_are_stored(generate, tmp_path):
    added = '"NewForCausalLM": ("new", "New")'
    generate(vllm(tmp_path, "0.10.0", added=added), vllm(tmp_path, "0.2.0"), only=["registry"])
    assert generate(vllm(tmp_path, "0.9.0.1"), only=["registry"]) == 0
    stored = json.loads(file_of("vllm", "registry", tmp_path).read_text())
    assert stored["releases"] == ["0.2.0", "0.9.0", "0.10.0"]
    changed = {name: list(changes) for name, changes in stored["changes"].items()}
    assert (changed["AcmeForCausalLM"], changed["NewForCausalLM"]) == (["0.2.0"], ["0.10.0"])


def test_sglang_registers_each_entry_class_under_its_own_name(generate, tmp_path):
    files = {
        "sglang/srt/models/one.py": "class A: ...\nEntryClass = A\n",
        "sglang/srt/models/two.py": "from x import B as Other\nEntryClass = [\n  Other,\n  C,\n]\n",
        "sglang/srt/models/helper.py": "class D: ...\n",
    }
    file = wheel(tmp_path / "s.whl", files | metadata("sglang", "0.5.1.post2"))
    assert generate(file, only=["registry"]) == 0
    rows = {"A": {"class": "one.A"}, "B": {"class": "two.B"}, "C": {"class": "two.C"}}
    assert written(tmp_path, "registry", "sglang") == {"0.5.1.post2": rows}


def test_a_release_that_cannot_be_read_is_named_and_changes_nothing(generate, tmp_path, capsys):
    generate(vllm(tmp_path, "0.2.0"), only=["registry"])
    assert generate(vllm(tmp_path, "0.3.0", added="**elsewhere()"), only=["registry"]) == 1
    assert "failed: registry of vllm 0.3.0" in capsys.readouterr().err
    assert list(written(tmp_path, "registry")) == ["0.2.0"]


@pytest.mark.parametrize(
    ("given", "why"),
    [("absent.whl", "is no wheel"), ("text", "is not a wheel"), ("other.whl", "has no METADATA")],
)
def test_what_is_no_release_is_refused(generate, tmp_path, capsys, given, why):
    (tmp_path / "text").write_text("text")
    wheel(tmp_path / "other.whl", metadata("other", "1.0"))
    with pytest.raises(SystemExit):
        generate(tmp_path / given, only=["pins"])
    assert why in capsys.readouterr().err


def made_up(server, **values):
    """A part with one key, from keywords such as v0_9_1."""
    data = {x[1:].replace("_", "."): {"key": value} for x, value in values.items()}
    return Part(server, json.loads(store.as_text(data)))


def test_a_release_that_was_not_read_goes_by_its_series():
    table = made_up("vllm", v0_9_1="a", v0_10_1="b", v0_10_3="c", v0_12_0=None)
    asked = ("0.8", "0.9.0", "0.9.5", "0.10.0", "0.10.2", "0.10.3", "0.11", "0.12", "0.40")
    assert "".join(table.get(parse_server(x), "key", "-") for x in asked) == "aaabbcc--"
    assert [x for x in asked if not table.doubt(parse_server(x))] == ["0.10.3", "0.12"]
    posts = made_up("sglang", v0_5_1="a", v0_5_2_post1="b")
    assert posts.get(parse_server("sglang==0.5.2"), "key") == "b"


def test_the_releases_that_a_fact_holds_for():
    table = made_up("vllm", v0_1_0=0, v0_2_0=1, v0_4_0=1, v0_6_0=0, v0_7_0=1)

    def holds(release):
        return table.get(release, "key")

    assert [run.versions for run in table.runs(holds)] == [">=0.2.0,<0.6.0", ">=0.7.0"]
    found = [table.evidence(parse_server(x), holds) for x in ("0.2", "0.3", "0.5")]
    assert {evidence.versions for evidence in found} == {">=0.2.0,<0.6.0"}
    assert [bool(evidence.doubt) for evidence in found] == [False, False, True]
    assert table.first(holds, after=parse_server("0.4")) == parse_server("0.7")
    assert table.first(holds, after=parse_server("0.7")) is None


def test_a_table_of_another_format_is_refused(tmp_path):
    (file := tmp_path / "part.json").write_text('{"format": 0}')
    with pytest.raises(QconvertError, match="another release of qconvert"):
        read_part("vllm", file)


@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_every_shipped_table_has_a_part_and_knows_the_newest_release(server):
    names = [file.stem for file in (FOLDER / server / "generated").glob("*.json")]
    assert {"pins", "registry"} < set(names) <= set(PARTS)
    assert {part(server, name).releases[-1] for name in names} == {parse_server(server)}
