"""The limits on finding the reference, and on what its small files may differ by."""

from dataclasses import replace

import pytest
import torch
from handmade import found, signs, store
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from qconvert.checkpoint.borrowed_files import complete
from qconvert.checkpoint.read import Checkpoint, open_checkpoint
from qconvert.checkpoint.record import read_record
from qconvert.checks.reference.borrowed_tokenizer import check_spare_rows, why_unfit
from qconvert.checks.reference.processor_settings import check_processor
from qconvert.checks.reference.same_model import shares_embeddings
from qconvert.checks.static.generation_settings import check_generation
from qconvert.checks.static.side_files import read_side_files
from qconvert.commands.reference import NoReference, find_reference


@pytest.mark.parametrize(
    ("rows", "factor", "is_same"),
    [(64, 1.0076, True), (64, 1.008, False), (31, 2, True), (32, 2, False)],
)
def test_embeddings_are_the_same_if_most_rows_differ_by_a_cast(tmp_path, rows, factor, is_same):
    original = signs(64, 128)
    changed = torch.cat([original[:rows] * factor, original[rows:]])
    sides = (store(tmp_path, {"model.embed_tokens.weight": x}) for x in (changed, original))
    assert shares_embeddings(*sides) is is_same


def test_the_largest_download_that_needs_no_asking(checkpoint_of, model_of, monkeypatch):
    checkpoint = open_checkpoint(checkpoint_of())
    record = read_record(checkpoint.location)
    # With a fingerprint, the folder would be known without a download.
    record = replace(record, source=replace(record.source, fingerprint=None))
    monkeypatch.setattr(Checkpoint, "bytes_to_download", 980_000_000)
    assert find_reference(None, record, checkpoint).location.root == model_of()
    monkeypatch.setattr(Checkpoint, "bytes_to_download", 1_020_000_000)
    with pytest.raises(NoReference):
        find_reference(None, record, checkpoint)


def side_files(folder, file, *contents):
    return (read_side_files(store(folder, files={file: content})) for content in contents)


@pytest.mark.parametrize(
    ("key", "before", "now", "severity"),
    [
        ("temperature", 0.7, 0, "warning"),
        ("temperature", 0.7, 1.95, "warning"),
        ("temperature", 0.7, 2.05, "error"),
        ("repetition_penalty", 1.1, 0.89, "error"),
        ("repetition_penalty", 1.1, 0.91, "warning"),
        ("repetition_penalty", 1.1, 1.95, "warning"),
        ("repetition_penalty", 1.1, 2.05, "error"),
        ("max_new_tokens", 100, 101, "warning"),
        ("max_new_tokens", 100, 99, "error"),
        ("top_k", None, 49, "warning"),
        ("top_k", None, 50, None),
        ("top_k", None, 51, "warning"),
    ],
)
def test_a_changed_sampling_default(tmp_path, key, before, now, severity):
    sides = side_files(tmp_path, "generation_config.json", {key: now}, {key: before})
    assert found(check_generation(*sides)) == (severity and f"{severity} generation-changed")


@pytest.mark.parametrize(
    ("mean", "expected"), [(0.500048, None), (0.500052, "error processor-changed")]
)
def test_the_digits_of_an_image_setting(tmp_path, mean, expected):
    settings = ({"image_mean": [x] * 3} for x in (mean, 0.5))
    sides = side_files(tmp_path, "preprocessor_config.json", *settings)
    assert found(check_processor(*sides)) == expected


def tokenizer_of(tokens):
    model = WordLevel({f"t{x}": x for x in range(tokens)}, "t0")
    return {"tokenizer.json": Tokenizer(model).to_str()}


def embeddings_of(rows):
    return {"model.embed_tokens.weight": torch.ones(rows, 1)}


@pytest.mark.parametrize(
    ("rows", "tokens", "fits"),
    [(2000, 976, True), (2000, 975, False), (12_000, 10_820, True), (12_000, 10_780, False)],
)
def test_how_many_rows_a_borrowed_tokenizer_may_leave_spare(tmp_path, rows, tokens, fits):
    source = store(tmp_path, embeddings_of(rows))
    other = store(tmp_path, files=tokenizer_of(tokens)).location
    completed = replace(source, location=complete(source.location, other, False))
    assert (why_unfit(completed, other) is None) is fits


@pytest.mark.parametrize(("rows", "expected"), [(40, None), (44, "warning tokenizer-differs")])
def test_spare_rows_are_padding_only_up_to_a_round_size(tmp_path, rows, expected):
    checkpoint = store(tmp_path, embeddings_of(rows), files=tokenizer_of(30))
    assert found(check_spare_rows(read_side_files(checkpoint))) == expected
