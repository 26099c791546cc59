"""The limits within which a head's pairs of channels count as turned."""

import pytest
import torch
from handmade import signs

from qconvert.checks.weights.fit import Pair
from qconvert.checks.weights.turns import _span
from qconvert.models.pairs import Heads


@pytest.mark.parametrize(
    ("angle", "pairs", "span"),
    [
        *((0.048, 100, None), (0.052, 100, 200)),
        *((0.88, 100, 200), (0.92, 100, None)),
        *((0.5, 24, None), (0.5, 26, 200)),
    ],
)
def test_when_a_head_is_turned(angle, pairs, span):
    theirs = signs(200, 128).float()
    angles = angle * (torch.arange(100) < pairs)[:, None]
    turned = torch.complex(*theirs.chunk(2)) * torch.polar(torch.ones(100, 1), angles)
    ours = torch.cat([turned.real, turned.imag])
    pair = Pair(lambda *at: ours[slice(*at)], lambda *at: theirs[slice(*at)], (200, 128))
    assert _span(pair, Heads(None, 0, 1, 200), [200]) == span
