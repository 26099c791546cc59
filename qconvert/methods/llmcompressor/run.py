"""Runs llmcompressor on our samples, and writes its codes and scales as the plan lays them out."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from compressed_tensors.utils import patch_attr
from llmcompressor import oneshot
from llmcompressor.core import LifecycleCallbacks
from llmcompressor.observers import fused_mappings
from llmcompressor.pipelines.cache import IntermediatesCache
from torch import Tensor
from torch.utils.data import DataLoader

from qconvert import rules
from qconvert.calibration.sample import MediaSample, Sample
from qconvert.checkpoint.output.write import writing
from qconvert.checkpoint.quantization.compressed_tensors import COMPRESSED_TENSORS
from qconvert.checkpoint.quantization.dialects import common_view, parse
from qconvert.checkpoint.quantization.transform_tensors import with_uses
from qconvert.checkpoint.read import Checkpoint, Derived
from qconvert.checkpoint.tensors import TORCH_DTYPES, as_bytes, put_tensor
from qconvert.errors import QconvertError
from qconvert.findings import Finding
from qconvert.methods.calibrate import MethodContext, calibrated_scales, measure
from qconvert.methods.llmcompressor.calling import calling
from qconvert.methods.llmcompressor.model import Loaded, load, with_padded_config
from qconvert.methods.llmcompressor.modifiers import check_arguments, modifiers, steps_of
from qconvert.methods.llmcompressor.schemes import compressed, observes_inputs
from qconvert.methods.source import read_padded
from qconvert.planning.llmcompressor_recipe.recipe import AUTOROUND
from qconvert.planning.plan import Plan
from qconvert.progress import progress
from qconvert.runtime.weights import AS_INTENDED, stored_weights
from qconvert.servers.transforms import find_uses
from qconvert.servers.vllm.dtypes import serving_dtype

_Batch = dict[str, Tensor]


def write_by_llmcompressor(context: MethodContext) -> None:
    """The scales that it gives no value are ours, measured on its result: they leave headroom."""
    plan, result = context.plan, context.result
    padded = with_padded_config(plan, context.work.scratch / "padded")
    tensors = _quantized(context, padded)
    if plan.outputs.keys() - tensors.keys():
        held = {k: Derived(plan.outputs[k], partial(as_bytes, v)) for k, v in tensors.items()}
        stored = padded.with_tensors(held, padded.specs)
        checkpoint = common_view(stored, COMPRESSED_TENSORS, lambda x: plan.schemes[x].weights.bits)
        uses = find_uses(plan.padded, parse(plan.config), stored)
        checkpoint = with_uses(checkpoint, stored, uses)
        schemes = {x: s.without_input_scale() for x, s in plan.schemes.items()}
        weights = stored_weights(checkpoint, plan.padded, schemes, AS_INTENDED)
        points = plan.calibrated_points
        measure(weights, plan.padded, points, context.samples, context.machine, result)
        tensors = calibrated_scales(plan, result.ranges) | tensors
    with writing(context.work, plan.outputs, plan.arrangement, resume=False) as writer:
        for name, tensor in tensors.items():
            put_tensor(writer, name, tensor)


def _quantized(context: MethodContext, padded: Checkpoint) -> dict[str, Tensor]:
    plan, machine, findings = context.plan, context.machine, context.result.findings
    on_cpu = not torch.accelerator.is_available()
    # Most CPUs multiply 16-bit numbers ten times slower.
    dtype = torch.float32 if on_cpu else getattr(torch, serving_dtype(padded.config))
    if not on_cpu and (machine.devices[0].type == "cpu" or machine.devices[0].index):
        raise QconvertError(
            f"llmcompressor always takes the first GPU, and cannot run on {machine.devices[0]}",
            "drop --device, and choose with CUDA_VISIBLE_DEVICES (empty for the CPU)",
        )
    with calling(plan, findings):
        check_arguments(plan)
    loaded = load(plan, padded, dtype)
    batches: Any = _traceable([_batch(x, dtype, plan) for x in context.samples], findings)
    if _pads_masks(plan, loaded, batches):
        loaded.network.set_attn_implementation("eager")
    with calling(plan, findings), _patched(plan, on_cpu):
        recipe = modifiers(plan, loaded, on_cpu, findings)
        with _followed(plan, loaded, len(recipe)):
            oneshot(
                trust_remote_code_model=plan.layout.blueprint.has_own_code,
                model=loaded.network,
                processor=object(),  # the samples are tokenized, and it must not load one
                dataset=DataLoader(batches, batch_size=None),
                recipe=recipe,
            )
        return dict(_stored(plan, loaded))


@contextmanager
def _followed(plan: Plan, loaded: Loaded, passes: int) -> Iterator[None]:
    """Each modifier makes a pass. llmcompressor draws bars of its own, so ours is left out."""
    linears = {loaded.network.get_submodule(loaded.module_name(x)) for x in plan.schemes}
    end_block = LifecycleCallbacks.sequential_epoch_end

    def counted(modules: list[Any], **named: Any) -> Any:
        result = end_block(modules, **named)
        advance(len(linears.intersection(modules)))
        return result

    with (
        progress("llmcompressor", passes * len(linears), "llmcompressor", has_bar=False) as advance,
        patch_attr(LifecycleCallbacks, "sequential_epoch_end", staticmethod(counted)),
    ):
        yield


def _batch(sample: Sample, dtype: torch.dtype, plan: Plan) -> _Batch:
    ids = torch.tensor([sample])
    given = sample.inputs if isinstance(sample, MediaSample) else {}
    cast = {key: x.to(dtype) if x.is_floating_point() else x for key, x in given.items()}
    if plan.layout.blueprint.encoded:
        return {"decoder_input_ids": ids, **cast}
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **cast}


def _traceable(batches: list[_Batch], findings: list[Finding]) -> list[_Batch]:
    """It traces the model on the first sample, and then wants those inputs of each."""
    kinds = dict.fromkeys(map(frozenset, batches))
    traced = max(kinds, key=lambda kind: sum(kind <= x.keys() for x in batches))
    kept = [x for x in batches if traced <= x.keys()]
    kept.insert(0, kept.pop([x.keys() == traced for x in kept].index(True)))
    if len(kept) < len(batches):
        message = (
            f"llmcompressor used {len(kept)} of the {len(batches)} samples, since it cannot take "
            "images and audio by turns"
        )
        fix = "nothing; --method refine uses both"
        findings.append(rules.finding("calibration-cut", "--calibration", message, fix))
    return kept


def _pads_masks(plan: Plan, loaded: Loaded, batches: list[_Batch]) -> bool:
    """AutoRound pads the samples to one length, but of a window's masks only eager attention's."""
    text = loaded.network.config.get_text_config()
    has_window = any(getattr(text, x, None) for x in ("sliding_window", "attention_chunk_size"))
    lengths = {x["input_ids"].numel() for x in batches if "input_ids" in x}
    return has_window and len(lengths) > 1 and any(x.modifier == AUTOROUND for x in steps_of(plan))


@contextmanager
def _patched(plan: Plan, on_cpu: bool) -> Iterator[None]:
    with ExitStack() as stack:
        # It lacks some of the matrices that vLLM fuses, whose parts must share a global scale.
        groups = [x for x in plan.layout.fused_groups.values() if len(x) > 1]
        fused = {tuple(x.name.rpartition(".")[2] for x in group) for group in groups}
        known = fused_mappings.FUSED_MODULE_MAPPINGS
        known += tuple(fused_mappings.FusedMapping(x[0], x) for x in sorted(fused))
        names = fused_mappings.FUSED_MODULE_NAMES.union(*fused)
        stack.enter_context(patch_attr(fused_mappings, "FUSED_MODULE_MAPPINGS", known))
        stack.enter_context(patch_attr(fused_mappings, "FUSED_MODULE_NAMES", names))
        if on_cpu:  # its AWQ pins memory, which needs a GPU's driver
            stack.enter_context(patch_attr(IntermediatesCache, "pin_memory", lambda *_: None))
        yield


def _stored(plan: Plan, loaded: Loaded) -> Iterator[tuple[str, Tensor]]:
    recipe = plan.method.recipe
    groups = recipe.groups_of(plan.layout) if recipe else {}
    for module, scheme in plan.schemes.items():
        step, asked = groups.get(plan.layout.linears[module].unit, (None, None))
        has_inputs = bool(step and step.modifier != AUTOROUND and observes_inputs(scheme, asked))
        linear = loaded.network.get_submodule(loaded.module_name(module))
        yield from compressed(plan, module, linear, has_inputs).items()
    for name in (*plan.copied, *plan.added):
        if name in loaded.in_memory:
            tensor = attrgetter(loaded.in_memory[name])(loaded.network).detach()
        elif name in plan.added:
            tensor = _added(plan, loaded, name).detach()
        else:  # such as an MTP layer, which transformers does not build
            tensor = read_padded(plan, name)
        spec = plan.outputs[name]
        yield name, tensor.to("cpu", TORCH_DTYPES[spec.dtype]).reshape(spec.shape)


def _added(plan: Plan, loaded: Loaded, name: str) -> Tensor:
    """The head that a rotation untied, or a transform's matrix, which its layer holds."""
    if name == f"{plan.layout.head}.weight":
        return loaded.network.get_output_embeddings().weight
    module, child, _ = name.rsplit(".", 2)
    return loaded.network.get_submodule(f"{loaded.module_name(module)}.{child}").weight
