"""A checkpoint that is being repaired, described by what it stores rather than by its config."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from qconvert.checkpoint.json_files import loosely
from qconvert.checkpoint.quantization import config, transforms
from qconvert.checkpoint.quantization.declared import InvalidConfig, Quantization, UnknownFormat
from qconvert.checkpoint.quantization.dialects import parse, read_declared
from qconvert.checkpoint.quantization.quantized_source import holds_codes
from qconvert.checkpoint.read import Checkpoint, Derived
from qconvert.checkpoint.tensors import as_bytes
from qconvert.checks.contents import Contents, is_plain
from qconvert.checks.static.scales import check_scales
from qconvert.checks.static.tensors import check_module
from qconvert.checks.weights.finite import scan_weights
from qconvert.errors import QconvertError
from qconvert.findings import Finding
from qconvert.formats.schemes import UNQUANTIZED, Scheme, TensorSpec
from qconvert.models.blueprint import UnsupportedLayout
from qconvert.models.layout import Layout
from qconvert.repairs import tensor_forms
from qconvert.repairs.stored_schemes import stored_scheme, unpacked
from qconvert.servers.base import Release
from qconvert.servers.interface import server_of
from qconvert.servers.vllm.loader import read_layout, split_experts

_FOREIGN_SUFFIXES = (".input_scale", "_scale_inv", ".weight_scale_2", ".weight_g_idx")


@dataclass
class RepairState:
    """`changed` and `left` tell the user what was done, and what could not be.

    `not_finite` is by the name of each tensor that holds NaN or infinity, until that is replaced.
    """

    checkpoint: Checkpoint
    layout: Layout
    schemes: dict[str, Scheme]
    kv_strategy: str | None
    server: Release
    not_finite: dict[str, Finding] = field(default_factory=dict)
    changed: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    has_original_tower: bool = False

    @property
    def view(self) -> Checkpoint:
        """With packed words as codes of their matrix's shape."""
        return unpacked(self.checkpoint, self.schemes)

    @property
    def contents(self) -> Contents:
        declared = self.layout, self.schemes, self.kv_strategy
        return Contents(self.view, *declared, unviewed=self.checkpoint, server=self.server)

    @property
    def main_scheme(self) -> Scheme:
        counts = Counter(self.schemes.values())
        return max(counts, key=counts.__getitem__, default=UNQUANTIZED)

    def change(self, added: Mapping[str, Derived], removed: Iterable[str] = ()) -> None:
        gone = set(removed)
        self.checkpoint = self.checkpoint.with_tensors(added, gone)
        self.not_finite = {name: x for name, x in self.not_finite.items() if name not in gone}

    def note(self, what: str, names: Collection[str]) -> None:
        """Tells the user what was done to `names`, if there are any."""
        if names:
            self.changed.append(f"{what}: {counted(names)}")

    def bad_tensors(self) -> set[str]:
        """Those that are missing, misshapen, or hold a value that cannot be right."""
        faults = [*check_scales(self.checkpoint)]
        for module in self.schemes:
            faults += check_module(self.checkpoint, module, self.schemes[module])
        return {fault.where for fault in faults if fault.severity == "error"} | {*self.not_finite}


def derived(spec: TensorSpec, compute: Callable[[], Tensor]) -> Derived:
    return Derived(spec, lambda: as_bytes(compute()))


def counted(names: Collection[str]) -> str:
    return next(iter(names)) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def read_state(stored: Checkpoint, server: Release, is_plain_copy: bool = False) -> RepairState:
    """`is_plain_copy` tells of one that `--scheme none` wrote, which may declare nothing."""
    checkpoint, new_names = tensor_forms.unwrap(stored)
    try:
        _refuse_read_only(stored)
        checkpoint = checkpoint.with_tensors(codes := tensor_forms.cast_codes(checkpoint))
        checkpoint = checkpoint.with_tensors(scales := tensor_forms.flat_scales(checkpoint))
        checkpoint = split_experts(checkpoint)
        layout = read_layout(view := unpacked(checkpoint, {}))
        declared, by_config = _declared(checkpoint, layout, server)
        if any(x.format.is_packed_in_words for x in by_config.values()):
            layout = read_layout(view := unpacked(checkpoint, by_config))
    except (UnknownFormat, UnsupportedLayout) as error:
        raise QconvertError(
            f"qconvert cannot repair {stored.name}: {error}",
            "quantize the original model; docs/repair.md lists what can be repaired",
        ) from error
    modules = (*layout.linears, *layout.other_matrices)
    quantized = [x for x in modules if not is_plain(checkpoint, x)]
    in_config = frozenset(scheme for _, scheme in declared.targets)
    schemes = {
        x: stored_scheme(checkpoint, view, x, by_config.get(x), in_config) for x in quantized
    }
    if not schemes and (by_config or not (declared.kv_strategy or is_plain_copy)):
        hint = "use `qconvert quantize`; with --scheme none, it only pads or adds KV scales"
        raise QconvertError(f"{stored.name} holds no quantized layer", hint)
    not_finite = {new_names.get(x.where, x.where): x for x in scan_weights(stored).findings}
    state = RepairState(checkpoint, layout, schemes, declared.kv_strategy, server, not_finite)
    state.note("took the extra prefix off the names", new_names)
    state.note("stored codes that had been cast to 16 bits as codes again", codes)
    state.note("stored the scales of rows as a column", scales)
    listed = [x for x in modules if x in schemes or not server_of(server).needs_no_entry(layout, x)]
    wrong = [x for x in listed if schemes.get(x) != by_config.get(x)]
    misread = (x.where for x in server_of(server).check_entries(layout, declared, schemes))
    state.note(
        "made `ignore` and `targets` agree with the files", dict.fromkeys([*wrong, *misread])
    )
    return state


def _refuse_read_only(stored: Checkpoint) -> None:
    # The copy's config would lose them, and nothing of the reference fits a rotated model.
    rotations = loosely(config.find_object(stored.config), transforms.KEY, dict)
    if rotations.get("config_groups"):
        raise UnknownFormat(f"its weights are rotated, as its {transforms.KEY} says")
    try:
        targets = read_declared(stored).targets
        schemes = [scheme for _, scheme in targets if holds_codes(stored)]
    except InvalidConfig:  # then only the tensors can tell
        schemes = []
        if foreign := next((x for x in stored.specs if x.endswith(_FOREIGN_SUFFIXES)), None):
            raise UnknownFormat(f"its config is invalid, and it holds {foreign}") from None
    if scheme := next((x for x in schemes if x.is_read_only), None):
        raise UnknownFormat(f"it is {scheme.name}, which qconvert verifies but does not write")
    if codes := next((x for x in stored.specs if x.endswith(".qweight")), None):
        raise UnknownFormat(f"it holds {codes}, as AWQ and GPTQ do, which qconvert does not write")


def _declared(
    checkpoint: Checkpoint, layout: Layout, server: Release
) -> tuple[Quantization, dict[str, Scheme]]:
    try:
        declared = parse(checkpoint.config)
        return declared, server_of(server).module_schemes(layout, declared)
    except InvalidConfig:  # it is written anew
        return parse({}), {}
