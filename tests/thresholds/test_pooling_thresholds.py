"""The limits by which embedders, rerankers and classifiers are judged, from both sides."""

import pytest
import torch

from qconvert.checks.pooling.metrics import Outputs, has_collapsed
from qconvert.checks.pooling.run import check_alone
from qconvert.reports.pooling import grade_of


@pytest.mark.parametrize(
    ("grade", "most", "least"),
    [
        ("very small", 1, 0.9981),
        ("small", 0.9979, 0.9902),
        ("moderate", 0.9898, 0.951),
        ("large", 0.949, 0),
    ],
)
def test_the_grades_of_a_cosine(grade, most, least):
    assert {grade_of({"cosine_mean": x}) for x in (most, least)} == {grade}


def test_the_cosine_of_a_collapse():
    assert has_collapsed({"cosine_mean": 0.49}) and not has_collapsed({"cosine_mean": 0.51})


@pytest.mark.parametrize(("inputs", "codes"), [(7, []), (8, ["output-collapse"])])
def test_how_many_equal_outputs_are_no_chance(inputs, codes):
    outputs = [Outputs([at], torch.ones(1, 1), torch.ones(1, 1)) for at in range(inputs)]
    assert [x.code for x in check_alone(outputs)] == codes
