"""Whether vLLM serves a model with its pooling runner (`_get_default_runner_type`)."""

from collections.abc import Mapping
from typing import Any

from qconvert.checkpoint.pooling_files import has_pooling
from qconvert.checkpoint.read import Checkpoint
from qconvert.models.sections import architectures_in
from qconvert.servers.releases.registry import suffixes
from qconvert.servers.vllm.architectures.table import architecture_named, table_release


def names_pooling_class(config: Mapping[str, Any]) -> bool:
    # With these tokens vLLM makes a classifier of rows of the head, so it is judged by that head.
    if config.get("classifier_from_token"):
        return False
    architecture = architecture_named(architectures_in(config))
    if architecture.is_listed:
        return architecture.runner == "pooling"
    by_suffix = (
        x for end, x in suffixes(table_release()).items() if architecture.name.endswith(end)
    )
    return next(by_suffix, None) == "pooling"


def is_pooling(checkpoint: Checkpoint) -> bool:
    """A pooling folder makes an embedder even of a class that could generate."""
    return names_pooling_class(checkpoint.config) or has_pooling(checkpoint.location)
