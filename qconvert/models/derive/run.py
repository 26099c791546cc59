"""Builds the model of a config, traces it, and writes down what was found."""

import inspect
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel
from transformers import __version__ as version
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.initialization import no_init_weights

from qconvert.errors import is_out_of_memory
from qconvert.models.blueprint import Blueprint, Renaming
from qconvert.models.derive.build import (
    build,
    cause_of,
    is_the_configs_fault,
    parse_config,
)
from qconvert.models.derive.parts import find_blocks, find_modules, multimodal_parts, pass_text
from qconvert.models.derive.settings import (
    encoded_width,
    read_settings,
    takes_audio,
)
from qconvert.models.derive.stacks import read_stacks, with_width_keys
from qconvert.models.derive.trace import TOKENS, Tracer
from qconvert.models.derive.widths import find_widths
from qconvert.models.lookup import Unbuilt
from qconvert.numerics import pinned_numerics

_LACKING_LIBRARY = re.compile(
    r"(?:requires the (?=\w+ library)|No module named '|environment: )(\w+)"
)


def derive(content: Mapping[str, Any], code: Path | None = None) -> Blueprint | Unbuilt:
    """`code` is the folder of a model whose own code the user has allowed to run."""
    network = None
    try:
        with _undisturbed():
            config = parse_config(content, code)
            settings = read_settings(config)  # building changes some
            network = build(config, torch.float32, bool(code))
            if why := _why_refused(network):
                return Unbuilt(why, is_refused=True)
            return replace(_describe(content, network, code), settings=settings)
    except Exception as error:  # each family validates its config in its own way
        if is_out_of_memory(error):
            raise
        if network is not None:
            why = f"text cannot be followed through the model: {cause_of(error)}"
            return Unbuilt(why, was_built=True)
        return _unbuilt(content, error, bool(code))


def _unbuilt(content: Mapping[str, Any], error: Exception, has_own_code: bool) -> Unbuilt:
    why = f"transformers cannot build it: {cause_of(error)}"
    library = isinstance(error, ImportError) and _LACKING_LIBRARY.search(str(error))
    if library and library[1] != "transformers":
        return Unbuilt(why, f"install {library[1]}, which the model needs", lacks_library=True)
    if has_own_code:
        return Unbuilt(f"its own code fails on transformers {version}: {cause_of(error)}")
    if (kind := content.get("model_type")) not in transformers.CONFIG_MAPPING:
        why = f"transformers {version} does not know the model_type {kind!r:.60}"
        return Unbuilt(why, "upgrade transformers, or else test the checkpoint on a server")
    is_invalid, is_passing = is_the_configs_fault(content, error), isinstance(error, OSError)
    return Unbuilt(
        why, is_invalid=is_invalid, lacks_library=is_passing or isinstance(error, ImportError)
    )


def _why_refused(network: Any) -> str | None:
    name = type(network).__name__
    if network.config.is_encoder_decoder and not takes_audio(network):
        return f"{name} is an encoder-decoder, and qconvert takes only those for speech"
    parts = (x for x in network.modules() if isinstance(x, PreTrainedModel))
    asked = {key for x in parts for key in inspect.signature(x.forward).parameters}
    if network.main_input_name != "input_ids" and "input_ids" not in asked:
        return f"{name} takes {network.main_input_name} and no tokens, so it is no language model"
    return None


@contextmanager
def _undisturbed() -> Iterator[None]:
    """The result is cached, so none of the caller's settings may count. It sees no warnings."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            with (
                torch.inference_mode(False),  # in that mode, the tracer would see other operators
                torch.no_grad(),
                torch.device("cpu"),
                no_init_weights(),
                pinned_numerics(),
            ):
                yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _describe(content: Mapping[str, Any], network: Any, code: Path | None) -> Blueprint:
    tensors = {name: tuple(x.shape) for name, x in network.state_dict().items()}
    blocks = find_blocks(network)
    tracer = Tracer(network, blocks)
    with tracer:
        entry = pass_text(network, tracer)
    text = list(tracer.traces)
    if code and tracer.traces[text[0]].shape[:-1] != (1, TOKENS):
        raise ValueError("its blocks do not take [batch, tokens, hidden]")
    modules = find_modules(network, entry, text, tracer)
    multimodal = list(multimodal_parts(network, blocks, text, tracer))
    stacks, kinds, sections, paddable = read_stacks(network, blocks, tracer)
    widths, along = find_widths(content, network, sections, paddable, code)
    # A decoder reads a tower's patches, and not what the tower's own head pools of them.
    towers = (x.prefix.rsplit(".", 2)[0] for x in stacks if x.modality == "vision" and modules.head)
    unused_heads = [rf"^{re.escape(tower)}\.head\." for tower in towers]
    made = Blueprint(
        architecture=type(network).__name__,
        tensors=tensors,
        stacks=stacks,
        kinds=kinds,
        modules=modules,
        multimodal=multimodal,
        lookups=[name for name, x in network.named_modules() if isinstance(x, nn.Embedding)],
        tied=network.get_expanded_tied_weights_keys(all_submodels=True),
        optional=[*_patterns(network, "missing"), r"\.num_batches_tracked$", *unused_heads],
        # One size's pattern for its MTP layer may match a block of a deeper size.
        passed_over=[
            x
            for x in _patterns(network, "unexpected")
            if not any(re.search(x, f"{block}.") for block in text)
        ],
        base_prefix=network.base_model_prefix,
        renamings=list(map(_renaming, get_model_conversion_mapping(network))),
        widths=widths,
        along_widths=along,
        has_own_code=bool(code),
        # A class for text alone may inherit its family's modalities.
        takes_audio=takes_audio(network) and bool(multimodal),
        encoded=encoded_width(network.get_submodule(entry).config),
    )
    examples = {id(kind): block for block, (_, kind) in made.blocks.items()}
    return replace(made, kinds=[with_width_keys(made, examples[id(x)], x) for x in kinds])


def _patterns(network: nn.Module, kind: str) -> list[str]:
    lists = (getattr(x, f"_keys_to_ignore_on_load_{kind}", None) for x in network.modules())
    return sorted({pattern for patterns in lists for pattern in patterns or ()})


def _renaming(rule: Any) -> Renaming:
    scopes = [""]
    if rule.scope_prefix is not None:
        scope, base = (x and f"{x}." for x in (rule.scope_prefix, rule.base_model_prefix))
        scopes = [base + scope, scope]
    operations = [
        (type(x).__name__, [getattr(x, key) for key in ("dim", "dim0", "dim1") if hasattr(x, key)])
        for x in getattr(rule, "operations", ())
    ]
    return Renaming(rule.compiled_sources.pattern, rule.target_patterns, scopes, operations)
