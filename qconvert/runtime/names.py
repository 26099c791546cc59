"""The only user of transformers' private mapping from names on disk to names in memory."""

from collections.abc import Iterable

from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key


def disk_names(network: nn.Module, stored: Iterable[str]) -> dict[str, str]:
    """For each in-memory name, the stored tensor that `from_pretrained` would put there."""
    mapping = get_model_conversion_mapping(network)
    renamings = [rule for rule in mapping if isinstance(rule, WeightRenaming)]
    names = {rename_source_key(name, renamings, [])[0]: name for name in stored}
    # A server ignores a stored copy of a tied weight, and so do we.
    for copy, original in network.get_expanded_tied_weights_keys().items():  # type: ignore[operator]
        if original in names:
            names[copy] = names[original]
    return names
