"""The only user of transformers' private mapping from names on disk to names in memory."""

from collections.abc import Iterable
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key


def disk_names(network: Any, stored: Iterable[str]) -> dict[str, str]:
    """For each in-memory name, the stored tensor that `from_pretrained` would put there."""
    mapping = get_model_conversion_mapping(network)
    renamings = [rule for rule in mapping if isinstance(rule, WeightRenaming)]
    names = {rename_source_key(name, renamings, [])[0]: name for name in stored}
    # A stored copy of a tied weight wins, in vLLM as in transformers.
    for copy, original in network.get_expanded_tied_weights_keys().items():
        if original in names and f"{copy}_packed" not in names:
            names.setdefault(copy, names[original])
    return names
