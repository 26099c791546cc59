"""One more pass, made only where there is a doubt, which shows some modules' inputs."""

from collections.abc import Collection, Sequence

from qconvert.calibration.sample import Sample
from qconvert.models.names import block_of
from qconvert.runtime.model import Model
from qconvert.runtime.scheduler import schedule


def run_through(model: Model, samples: Sequence[Sample], modules: Collection[str]) -> None:
    """As far as the last block of these modules, for the sake of the model's observer."""
    neutral = model.layout.naming.neutral
    left = {block_of(neutral(f"{module}.weight")) for module in modules}
    with schedule([model.job(sample) for sample in samples]) as passes:
        for calls in passes:
            block = model.run_block(calls)
            block.unload()
            left.discard(block_of(neutral(f"{block.name}.weight")))
            if not left:
                return
