"""The layers that a release's config is asked about."""

from typing import Any

from .stand_ins import class_named

REFUSALS = (ValueError, RuntimeError, ImportError, AssertionError, NameError)


def layer_of(kind: str) -> Any:
    base = class_named("LinearBase" if kind.endswith("Linear") else kind)
    layer = type(kind, (base,), {})()
    layer.tp_group, layer.serves_fused_mxfp4 = None, False
    return layer
