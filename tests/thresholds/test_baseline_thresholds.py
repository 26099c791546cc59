"""The limits on how much worse than its baseline a job may be."""

import pytest
from handmade import found

from qconvert import thresholds
from qconvert.batch.baseline import compare, measured
from qconvert.batch.model_quality import check_perplexity


def job(kls, weights):
    samples = [{"digest": str(at), "tokens": 10, "kl_mean": kl} for at, kl in enumerate(kls)]
    report = {"verdict": "pass", "breakdown": {"samples": samples}, "source": {"digest": weights}}
    return measured({"name": "job", "report": report})


@pytest.mark.parametrize(
    ("weights", "before", "spread", "sound", "regressed"),
    [
        ("same", 1.0, 0.1, 0.196, 0.204),  # the spread of two samples is their standard error
        ("other", 1.0, 0, 0.49, 0.51),
        ("other", 0.0001, 0, 0.00098, 0.00102),
    ],
)
def test_a_rise_of_the_kl(weights, before, spread, sound, regressed):
    def result(rise):
        now = job([before + rise - spread, before + rise + spread], weights)
        return found(compare(now, [job([before] * 2, "same")], 1).findings)

    assert (result(sound), result(regressed)) == (None, "error kl-regressed")


@pytest.mark.parametrize(("now", "expected"), [(14.7, None), (15.3, "error perplexity-regressed")])
def test_the_rise_of_perplexity_that_a_recipe_allows_by_default(now, expected):
    assert found(check_perplexity(now, 10, thresholds.MAX_PERPLEXITY_RISE, "")) == expected
