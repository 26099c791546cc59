"""Embedders, rerankers and classifiers: their folders, their heads, and how they are judged."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import altered, by_code, make_tokenizer, read_config, read_tensors
from tokenizers.processors import TemplateProcessing

import qconvert
from qconvert import QconvertError
from qconvert.batch.baseline import compare, measured
from qconvert.calibration.data.sources import read_rows
from qconvert.calibration.pooling_samples import pooling_samples
from qconvert.calibration.sample import PairSample
from qconvert.checkpoint.digests import content
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checks.pooling import metrics
from qconvert.reports.html import render
from qconvert.reports.terminal import print_report
from qconvert.runtime.model import Machine, Model
from qconvert.runtime.passes import final_states
from qconvert.runtime.weights import Weights

QUICK = {"samples": 2, "seq_len": 48}
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 272}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 64, "initializer_range": 0.05}
DENSE = {"in_features": 128, "out_features": 32, "activation_function": "torch.nn.Tanh"}


def write(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def encoder(folder, name="BertModel", **settings):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    kind(kind.config_class(**SIZES, **settings)).save_pretrained(folder)
    tokenizer = make_tokenizer(template=None)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 1), ("</s>", 2)]
    )
    tokenizer.save_pretrained(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    names = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
    write(folder / "tokenizer_config.json", settings | names)
    return folder


def with_steps(folder, mode="mean_tokens", dense=True):
    kinds = ["Transformer", "Pooling", *["Dense"] * dense, "Normalize"]
    modules = [
        {"path": f"{at}_{kind}" if at else "", "type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(kinds)
    ]
    write(folder / "modules.json", modules)
    write(folder / "1_Pooling/config.json", {f"pooling_mode_{mode}": True})
    write(folder / "sentence_bert_config.json", {"max_seq_length": 40})
    write(folder / "config_sentence_transformers.json", {"prompts": {"query": "query: "}})
    if dense:
        write(folder / "2_Dense/config.json", DENSE)
        weights = {"linear.weight": torch.randn(32, 128) / 8, "linear.bias": torch.randn(32) / 8}
        save_file(weights, folder / "2_Dense/model.safetensors")
    return folder


def quantized(source, **options):
    output = source.with_name("output")
    options = {"target": "h100", "no_verify": True, **QUICK, **options}
    assert qconvert.quantize(source, output=output, **options).verdict != "fail"
    return output


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    source = with_steps(encoder(tmp_path_factory.mktemp("embedder") / "model"))
    return source, quantized(source)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker") / "model"
    source = encoder(folder, "BertForSequenceClassification", num_labels=1)
    return source, quantized(source)


def errors(report):
    return {x.code: x.where for x in report.findings if x.severity == "error"}


def our_outputs(folder, rows):
    checkpoint = open_checkpoint(folder)
    model = Model(Weights(checkpoint), torch.float32, Machine((torch.device("cpu"),)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    taken = pooling_samples(rows, tokenizer, checkpoint, model.layout, 8, 512, None)
    return tokenizer, list(final_states(model, [x.sample for x in taken], "test"))


def test_an_embedder_keeps_its_folders_and_is_judged_by_cosine(embedder, capsys):
    source, output = embedder
    for file in (x for x in source.rglob("*") if x.is_file() and x.parent != source):
        assert (output / file.relative_to(source)).read_bytes() == file.read_bytes()
    assert read_config(output)["quantization_config"].get("kv_cache_scheme") is None
    report = qconvert.verify(output, **QUICK, min_cosine=0.99999)
    assert errors(report) == {"cosine-below-limit": "cosine_mean"}
    assert (report.model_task, report.dtype) == ("embed", "float16")
    assert 0.998 < report.metrics["cosine_min"] <= report.metrics["cosine_mean"] < 1
    print_report(report, verbose=True)
    assert "cosine 0.99" in capsys.readouterr().out
    assert f"{report.metrics['cosine_mean']:.4f}</td>" in render({"a": report, "b": report})

    now, worse = ({"name": "job", "report": report.to_dict()} for _ in range(2))
    for row in worse["report"]["breakdown"]["samples"]:
        row["cosine_distance"] += 0.01
    assert not compare(measured(now), [measured(now)], 1.5).findings
    (finding,) = compare(measured(worse), [measured(now)], 1.5).findings
    assert (finding.code, finding.where) == ("kl-regressed", "cosine_distance")


def test_a_text_is_cut_pooled_and_projected_as_its_folders_say(embedder, tmp_path):
    source, text = embedder[0], "A text that is longer than the forty tokens that it takes."
    write(tmp_path / "rows.json", [{"text": text}])
    tokenizer, (ours,) = our_outputs(source, read_rows(tmp_path / "rows.json", 1))
    inputs = tokenizer(text, truncation=True, max_length=40, return_tensors="pt")
    pooled = transformers.AutoModel.from_pretrained(source)(**inputs).last_hidden_state.mean(1)
    dense = load_file(source / "2_Dense/model.safetensors")
    expected = (pooled @ dense["linear.weight"].T + dense["linear.bias"]).tanh()
    assert torch.allclose(ours, expected / expected.norm(), atol=1e-5)


def test_a_pair_is_scored_as_transformers_scores_it(reranker, tmp_path):
    source, query, documents = reranker[0], "Who?", ["Nobody.", "Somebody else."]
    write(tmp_path / "rows.json", [{"query": query, "documents": documents}])
    tokenizer, ours = our_outputs(source, read_rows(tmp_path / "rows.json", 1, has_pairs=True))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    for found, document in zip(ours, documents, strict=True):
        inputs = tokenizer(query, document, return_tensors="pt")
        assert inputs["token_type_ids"].any()
        assert torch.allclose(found, model(**inputs).logits, atol=1e-5)


def double(name):
    return lambda tensors: tensors[name].mul_(2)


def test_a_doubled_scale_is_blamed_on_its_block(embedder, tmp_path):
    source, output = embedder
    scale = double("encoder.layer.1.attention.output.dense.weight_scale")
    report = qconvert.verify(altered(output, tmp_path / "copy", scale), reference=source, **QUICK)
    assert any(where.startswith("encoder.layer.1") for where in errors(report).values())


def test_a_reranker_is_judged_by_score_and_rank_and_its_head_is_compared(reranker, tmp_path):
    source, output = reranker
    assert read_tensors(output)["classifier.weight"].dtype == torch.float16
    report = qconvert.verify(output, **QUICK, max_kl=0.01)
    assert (report.verdict, report.model_task) == ("pass", "rerank")
    assert 0 < report.metrics["score_error"] < 0.05 and "rank_agreement" in report.metrics
    copy = altered(output, tmp_path / "copy", double("classifier.weight"))
    found = errors(qconvert.verify(copy, reference=source, **QUICK))
    assert found["weight-damaged"] == "classifier.weight" and "layer-damaged" in found


def test_other_labels_and_a_quantized_head_fail(reranker, tmp_path):
    source, output = reranker
    copy = altered(output, tmp_path / "a", config=lambda x: x.update(id2label={"0": "spam"}))
    assert errors(qconvert.verify(copy, reference=source, static=True)) == {
        "config-changed": "id2label"
    }

    def quantize_head(tensors):
        tensors["classifier.weight"] = tensors["classifier.weight"].to(torch.float8_e4m3fn)
        tensors["classifier.weight_scale"] = torch.ones(1, 1)

    def declare(config):
        ignored = config["quantization_config"]["ignore"]
        ignored[:] = [x for x in ignored if "classifier" not in x]

    copy = altered(output, tmp_path / "b", quantize_head, declare)
    assert errors(qconvert.verify(copy, static=True))["head-quantized"] == "classifier"


def other_dense(folder):
    path = folder / "2_Dense/model.safetensors"
    save_file({name: -x for name, x in load_file(path).items()}, path)


OUTSIDE = [{"path": "../model/1_Pooling", "type": "sentence_transformers.models.Pooling"}]


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda x: shutil.rmtree(x / "1_Pooling"), "file-missing"),
        (lambda x: (x / "modules.json").unlink(), "file-missing"),
        (lambda x: (x / "2_Dense/model.safetensors").unlink(), "file-missing"),
        (lambda x: (x / "sentence_bert_config.json").unlink(), "file-missing"),
        (lambda x: write(x / "modules.json", OUTSIDE), "file-damaged"),
        (lambda x: write(x / "1_Pooling/config.json", {"pooling_mode": "cls"}), "pooling-changed"),
        (lambda x: write(x / "config_sentence_transformers.json", {}), "pooling-changed"),
        (other_dense, "pooling-changed"),
    ],
)
def test_a_lost_or_changed_step_fails_and_is_repaired(embedder, tmp_path, damage, code):
    source, output = embedder
    copy = altered(output, tmp_path / "copy", lambda tensors: None)
    before = content(open_checkpoint(copy))
    damage(copy)
    assert content(open_checkpoint(copy)) != before
    assert code in errors(qconvert.verify(copy, reference=source, static=True))
    mended = tmp_path / "mended"
    qconvert.repair(copy, output=mended, reference=source, target="h100", no_verify=True)
    assert qconvert.verify(mended, reference=source, static=True).verdict == "pass"


@pytest.mark.parametrize(
    "change",
    [
        lambda modules: modules[0].update(type="custom_st.MultiModalTransformer"),
        lambda modules: modules.insert(1, {"path": "1_Pooling", "type": "WeightedLayerPooling"}),
    ],
)
def test_an_unusual_step_is_no_fault(tmp_path, change):
    source = with_steps(encoder(tmp_path / "model"), dense=False)
    modules = json.loads((source / "modules.json").read_text())
    change(modules)
    write(source / "modules.json", modules)
    report = qconvert.verify(quantized(source), **QUICK)
    assert not errors(report) and report.metrics["cosine_mean"] > 0.99


def test_a_lost_head_is_restored_with_its_biases(reranker, tmp_path):
    def lose(tensors):
        for name in [x for x in tensors if "classifier." in x or "pooler." in x]:
            del tensors[name]

    source, output = reranker
    copy, mended = altered(output, tmp_path / "copy", lose), tmp_path / "mended"
    qconvert.repair(copy, output=mended, reference=source, target="h100", no_verify=True)
    assert read_tensors(mended).keys() == read_tensors(output).keys() > read_tensors(copy).keys()


def test_another_spelling_of_the_same_pooling_is_no_change(embedder, tmp_path):
    copy = altered(embedder[1], tmp_path / "copy", lambda tensors: None)
    write(copy / "1_Pooling/config.json", {"pooling_mode": "mean", "include_prompt": True})
    assert not errors(qconvert.verify(copy, reference=embedder[0], static=True))


@pytest.mark.sweep
def test_a_pickled_projection_is_copied_and_never_loaded(embedder, tmp_path):
    source = shutil.copytree(embedder[0], tmp_path / "model")
    (source / "2_Dense/model.safetensors").unlink()
    (source / "2_Dense/pytorch_model.bin").write_bytes(b"no pickle at all")
    report = qconvert.verify(output := quantized(source), **QUICK)
    assert (output / "2_Dense/pytorch_model.bin").read_bytes() == b"no pickle at all"
    assert report.verdict == "pass" and any("2_Dense" in x for x in report.skipped)


def test_what_does_not_apply_is_refused(embedder, reranker):
    with pytest.raises(QconvertError, match="no KL for --max-kl"):
        qconvert.verify(embedder[1], max_kl=0.1)
    with pytest.raises(QconvertError, match="--min-cosine is for embedders"):
        qconvert.verify(reranker[1], min_cosine=0.9)
    with pytest.raises(QconvertError, match="generates text"):
        qconvert.verify(embedder[1], endpoint="http://localhost:1")
    with pytest.raises(QconvertError, match="KV cache"):
        qconvert.plan(embedder[0], target="h100", kv_cache="fp8")


@pytest.mark.sweep
def test_a_causal_class_is_an_embedder_only_with_a_pooling_folder(model_of, tmp_path):
    def bare(tensors):
        tensors.pop("lm_head.weight", None)
        tensors.update({x.removeprefix("model."): tensors.pop(x) for x in list(tensors)})

    assert qconvert.plan(model_of("qwen3"), target="h100").model_task == "generate"
    source = with_steps(altered(model_of("qwen3"), tmp_path / "model", bare), "lasttoken", False)
    report = qconvert.verify(quantized(source), **QUICK)
    assert (report.verdict, report.model_task, report.kv_cache_dtype) == (
        "pass",
        "embed",
        "bfloat16",
    )


@pytest.mark.sweep
def test_without_a_reference_a_constant_output_fails(embedder, tmp_path):
    def flatten(tensors):
        tensors["encoder.layer.1.output.LayerNorm.weight"].zero_()

    copy = altered(embedder[1], tmp_path / "copy", flatten)
    assert "output-collapse" in by_code(qconvert.verify(copy, no_reference=True, **QUICK))


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "int8"},
        pytest.param({"scheme": "nvfp4", "target": "b200"}, marks=pytest.mark.sweep),
        pytest.param({"scheme": "int8", "method": "refine"}, marks=pytest.mark.sweep),
        pytest.param({"scheme": "int8", "distill": True}, marks=pytest.mark.sweep),
        pytest.param({"max_size": "370kB", "target": "b200"}, marks=pytest.mark.sweep),
    ],
)
def test_the_methods_need_no_logits(tmp_path, options):
    labels = {"id2label": dict(enumerate(["O", "PER", "LOC"]))}
    source = encoder(tmp_path / "model", "RobertaForTokenClassification", **labels)
    report = qconvert.verify(quantized(source, **options), samples=2, seq_len=512)
    assert (report.verdict, report.model_task) == ("pass", "token_classify")
    assert report.metrics["top1_agreement"] > 0.8


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("a.jsonl", '{"anchor": "q", "positive": "a", "negative_1": "b", "score": 1}', None),
        ("a.jsonl", '{"query": "q", "pos": ["a"], "neg": [{"text": "b"}]}', None),
        ("a.csv", "sentence1,sentence2,negative\nq,a,b\n", None),
        ("a.json", '[{"x": "q", "y": ["a", "b"]}]', "x,y"),
    ],
)
def test_a_query_is_read_with_its_documents(tmp_path, name, text, columns):
    (tmp_path / name).write_text(text)
    (row,) = read_rows(tmp_path / name, None, columns, has_pairs=True)
    assert (row.text, row.documents) == ("q", ("a", "b"))


def test_ranks_are_compared_within_each_query():
    scores = [("a", 3, 1), ("a", 2, 2), ("a", 0, 0), ("b", 9, -1), ("b", 8, -2)]
    outputs = [
        metrics.Outputs(PairSample([at], [], query), *torch.tensor([[[ours]], [[theirs]]]).float())
        for at, (query, ours, theirs) in enumerate(scores)
    ]
    found, _ = metrics.measure(outputs, "rerank", {})
    assert (found["rank_agreement"], found["top1_agreement"]) == (0.75, 0.5)


@pytest.mark.sweep
def test_a_head_that_transformers_lacks_is_kept_and_compared(model_of, tmp_path):
    def with_score(tensors):
        tensors["score.0.weight"] = torch.randn(128, 128).bfloat16()
        tensors["score.2.weight"] = torch.randn(1, 128).bfloat16()

    def named(config):
        config["architectures"] = ["Qwen2ForRewardModel"]

    source = altered(model_of("qwen2"), tmp_path / "model", with_score, named)
    report = qconvert.verify(output := quantized(source), **QUICK)
    assert report.verdict == "pass" and any("score.0" in x for x in report.skipped)
    copy = altered(output, tmp_path / "copy", double("score.2.weight"))
    found = errors(qconvert.verify(copy, reference=source, **QUICK))
    assert found == {"weight-damaged": "score.2.weight"}


@pytest.mark.sweep
def test_a_masked_model_with_a_pooling_folder_is_an_embedder(tmp_path):
    source = with_steps(encoder(tmp_path / "model", "RobertaForMaskedLM"), "cls_token")
    report = qconvert.verify(quantized(source), **QUICK)
    assert (report.verdict, report.model_task) == ("pass", "embed")
