"""Which padding the original's LoRA adapters survive.

vLLM copies an adapter into zeroed buffers of the padded size (lora/layers/), so channels that are
appended do no harm. But where an adapter holds gate and up in one matrix, up's rows are looked for
after the padded gate, and land on other channels with no error.
"""

from qconvert.models.layout import Layout, Linear
from qconvert.servers.base import Release
from qconvert.servers.deployment import Deployment
from qconvert.servers.vllm.modules import architecture_of

# vLLM splits the adapters of stacked experts rightly only when it cuts them for ranks.
_CUT_RIGHTLY_SINCE = Release(0, 35)


def fused_widths(layout: Layout, deployment: Deployment) -> set[str]:
    """The keys of the widths whose padding misplaces an adapter's rows."""
    server = deployment.server
    is_cut = deployment.tp > 1 and server.name == "vllm" and server >= _CUT_RIGHTLY_SINCE
    is_stacked = "stacked_adapters" in architecture_of(layout).row and not is_cut

    def is_fused(linear: Linear) -> bool:
        return linear.role.parts > 1 or (is_stacked and linear.expert is not None)

    leaders = (group[0] for group in layout.served_groups.values())
    return {x.width_key for x in leaders if x.width_key and is_fused(x)}
