"""Which mix to measure next. The measured KL is close to a straight line in the estimated one."""

import math
from collections.abc import Mapping, Sequence

from qconvert.methods.target_kl.mixes import Mix

MOST_TRIALS = 7  # with one kind of KV cache
_MOST_MISSES = 4  # then the largest mix shows whether any will do
_AIM = 0.98  # of the limit
_AFTER_A_MISS = 0.95  # times that
_WORTH_A_TRIAL = 0.01  # of the mix's bytes
_FAR_UNDER = 0.8


def smallest_met(measured: Mapping[Mix, float], limit: float) -> Mix | None:
    return min((x for x in measured if measured[x] <= limit), key=lambda x: x.nbytes, default=None)


def next_mix(mixes: Sequence[Mix], measured: Mapping[Mix, float], limit: float) -> Mix | None:
    """None once the search is over: one meets the limit closely enough, or the largest misses it.

    `measured` is in the order of the trials, and has infinity where outputs were not finite.
    """
    met = smallest_met(measured, limit)
    end = met.nbytes if met else math.inf
    missed = sorted((x for x in measured if x.nbytes < end), key=lambda x: x.nbytes)
    between = [x for x in mixes if (missed[-1].nbytes if missed else -1) < x.nbytes < end]
    if not between or len(measured) >= MOST_TRIALS:
        return None
    if not met and len(missed) >= _MOST_MISSES:
        return between[-1]
    if missed and math.isinf(measured[missed[-1]]):
        return between[len(between) // 2]
    near = met or missed[-1]
    # Two close points would make a slope of their noise, unless the answer lies between them.
    far = missed[-1] if met and missed else max(measured, key=lambda x: abs(x.loss - near.loss))
    slope = (measured[far] - measured[near]) / (far.loss - near.loss) if far is not near else 0
    if not 0 < slope < math.inf:
        slope = measured[near] / near.loss if near.loss else 0
    aim = limit * _AIM * (1 if met else _AFTER_A_MISS ** (len(missed) - 1))
    hopeful = (x for x in between if measured[near] + slope * (x.loss - near.loss) <= aim)
    guess = next(hopeful, None)
    if not met:
        return guess or between[-1]
    if guess and missed and list(measured)[-1] is missed[-1]:
        # The estimates were too hopeful, and would creep up on the limit. Go by size alone instead.
        low = missed[-1]
        share = (measured[low] - aim) / (measured[low] - measured[met])
        least = max(guess.nbytes, low.nbytes + share * (met.nbytes - low.nbytes))
        guess = next((x for x in between if x.nbytes >= least), guess)
    if not guess and measured[met] < _FAR_UNDER * limit:
        guess = between[-1]
    return guess if guess and guess.nbytes <= (1 - _WORTH_A_TRIAL) * met.nbytes else None
