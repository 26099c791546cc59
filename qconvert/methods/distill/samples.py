"""What is distilled on. Fitted to one kind of text alone, a model loses more on the others."""

from collections.abc import Sequence

from qconvert.calibration.data.sources import calibration_rows
from qconvert.calibration.pooling_samples import pooling_samples
from qconvert.calibration.sample import Sample
from qconvert.calibration.tokens import load_tokenizer, take_samples
from qconvert.methods.calibrate import Data, interleaved
from qconvert.planning.method import varied_rows
from qconvert.planning.plan import Plan
from qconvert.progress import say
from qconvert.runtime.model import Machine


def with_varied_text(
    samples: Sequence[Sample], plan: Plan, data: Data, machine: Machine
) -> list[Sample]:
    """The user's samples, with bundled ones spread among them."""
    if data.is_bundled or plan.layout.blueprint.encoded:  # which is only ever sent audio
        return list(samples)
    count, length = varied_rows(len(samples), data.seq_len)
    tokenizer = load_tokenizer(plan.source, machine.trust_remote_code)
    given = calibration_rows(None, count), tokenizer, plan.source
    if plan.layout.generates:
        taken = take_samples(*given, count=count, seq_len=length)
    else:
        taken = pooling_samples(
            *given, layout=plan.layout, count=count, seq_len=length, processor=None
        )
    say(f"--distill adds {len(taken)} bundled rows, so that the fit holds for other kinds of text")
    return interleaved(samples, [x.sample for x in taken])
