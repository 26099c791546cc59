"""Zero-padding of the MLP's width. The added channels are zero, so the model's function stays."""

from collections.abc import Mapping
from dataclasses import dataclass

from qconvert.formats.schemes import Scheme, TensorSpec
from qconvert.layout.model import Layout, split_layer_name
from qconvert.layout.roles import ROLES
from qconvert.planning.servability import aligned_width
from qconvert.targets.gpus import Target
from qconvert.targets.serving import serving_kernel


@dataclass(frozen=True)
class Padding:
    """`tensors` gives for each padded tensor its axis, and the projections stacked along it."""

    width: int
    padded_width: int
    reason: str
    tensors: dict[str, tuple[int, int]]

    def padded_spec(self, name: str, spec: TensorSpec) -> TensorSpec:
        if name not in self.tensors:
            return spec
        axis, parts = self.tensors[name]
        shape = list(spec.shape)
        shape[axis] = self.padded_width * parts
        return TensorSpec(spec.dtype, tuple(shape))


def plan_padding(
    layout: Layout,
    specs: Mapping[str, TensorSpec],
    schemes: Mapping[str, Scheme],
    target: Target,
    tp: int,
) -> Padding | None:
    """None where the width suits already, or where padding would change the model."""
    in_mlp = {schemes[name] for name in schemes if layout.linears[name].role.width == "mlp"}
    kernels = [kernel for scheme in in_mlp if (kernel := serving_kernel(scheme, target))]
    kernel = max(kernels, key=lambda kernel: kernel.prefers, default=None)
    padded_width = aligned_width(layout.width, kernel.prefers if kernel else 1, tp)
    tensors = _tensors_along_width(specs, layout.width)
    if padded_width == layout.width or tensors is None:
        return None
    reason = (
        f"{kernel.name} wants multiples of {kernel.prefers} on each rank at tp {tp}"
        if kernel
        else f"it must divide by tp {tp}"
    )
    return Padding(layout.width, padded_width, reason, tensors)


def _tensors_along_width(
    specs: Mapping[str, TensorSpec], width: int
) -> dict[str, tuple[int, int]] | None:
    """Quantized or not, and in MTP layers too: all take their width from the one config key."""
    found = {}
    for name, spec in specs.items():
        if ".mlp." not in name:
            continue
        module, _, suffix = name[name.rindex(".mlp.") + 1 :].rpartition(".")
        role = ROLES.get(module)
        if role is None:
            if width in spec.shape and split_layer_name(name):
                return None  # a norm across the width would count the zeros
            continue
        axis = 0 if role.split == "rows" else 1
        if (suffix == "weight" or axis == 0) and spec.shape[axis : axis + 1] == (
            width * role.parts,
        ):
            found[name] = (axis, role.parts)
    return found
