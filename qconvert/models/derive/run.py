"""Builds the model of a config, traces it, and writes down what was found."""

import inspect
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import __version__ as version
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.initialization import no_init_weights
from transformers.modeling_layers import GradientCheckpointingLayer

from qconvert.errors import is_out_of_memory
from qconvert.models import roles
from qconvert.models.blueprint import BlockKind, Blocks, Blueprint, Modules, Renaming, Settings
from qconvert.models.derive.build import (
    HiddenStates,
    build,
    cause_of,
    is_the_configs_fault,
    parse_config,
)
from qconvert.models.derive.roles import NARROW, block_kind
from qconvert.models.derive.trace import ENCODER_TOKENS, TOKENS, BlockTrace, Tracer, tower_inputs
from qconvert.models.derive.widths import Paddable, find_widths
from qconvert.models.lookup import Unbuilt
from qconvert.models.names import block_of, is_within, split_expert
from qconvert.models.roles import Role

_LACKING_LIBRARY = re.compile(
    r"(?:requires the (?=\w+ library)|No module named '|environment: )(\w+)"
)
_LEAST_LINEARS = 4  # in a numbered module that is a block without being declared one
# Each family has its own names for these, and its config class knows them.
_COMMON_KEYS = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "vocab_size", "max_position_embeddings", "num_experts_per_tok"),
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
    if network.config.is_encoder_decoder and not _takes_audio(network):
        return f"{name} is an encoder-decoder, and qconvert takes only those for speech"
    parts = (x for x in network.modules() if isinstance(x, PreTrainedModel))
    asked = {key for x in parts for key in inspect.signature(x.forward).parameters}
    if network.main_input_name != "input_ids" and "input_ids" not in asked:
        return f"{name} takes {network.main_input_name} and no tokens, so it is no language model"
    return None


def _takes_audio(network: Any) -> bool:
    """Some classes have an audio tower only if their config has a section for it."""
    sections = [x for _, x in _sections(network.config, "") if hasattr(x, "audio_config")]
    return (
        any(x.audio_config for x in sections) if sections else "audio" in network.input_modalities
    )


def _encoded_width(config: Any) -> int:
    if not config.is_encoder_decoder:
        return 0
    return (getattr(config, "encoder_config", None) or config).hidden_size


@contextmanager
def _undisturbed() -> Iterator[None]:
    """The caller's random numbers and device play no part, and it sees no warnings of this run."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            with torch.device("cpu"), torch.no_grad(), no_init_weights():
                yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _describe(content: Mapping[str, Any], network: Any, code: Path | None) -> Blueprint:
    tensors = {name: tuple(x.shape) for name, x in network.state_dict().items()}
    blocks = _find_blocks(network)
    tracer = Tracer(network, blocks)
    with tracer:
        entry = _pass_text(network, tracer)
    text = list(tracer.traces)
    if code and tracer.traces[text[0]].shape[:-1] != (1, TOKENS):
        raise ValueError("its blocks do not take [batch, tokens, hidden]")
    modules = _find_modules(network, entry, text, tracer)
    multimodal = list(_multimodal(network, blocks, text, tracer))
    stacks, kinds, sections, paddable = _read_stacks(network, blocks, tracer)
    widths, along = find_widths(content, network, sections, paddable, code)
    made = Blueprint(
        architecture=type(network).__name__,
        tensors=tensors,
        stacks=stacks,
        kinds=kinds,
        modules=modules,
        multimodal=multimodal,
        lookups=[name for name, x in network.named_modules() if isinstance(x, nn.Embedding)],
        tied=network.get_expanded_tied_weights_keys(all_submodels=True),
        optional=[*_patterns(network, "missing"), r"\.num_batches_tracked$"],
        passed_over=_patterns(network, "unexpected"),
        base_prefix=network.base_model_prefix,
        renamings=list(map(_renaming, get_model_conversion_mapping(network))),
        widths=widths,
        along_widths=along,
        has_own_code=bool(code),
        takes_audio=_takes_audio(network),
        encoded=_encoded_width(network.get_submodule(entry).config),
    )
    examples = {id(kind): block for block, (_, kind) in made.blocks.items()}
    return replace(made, kinds=[_with_keys(made, examples[id(x)], x) for x in kinds])


def _find_blocks(network: nn.Module) -> dict[str, nn.Module]:
    declared = {x for m in network.modules() for x in getattr(m, "_no_split_modules", None) or ()}
    found = {}
    for name, module in network.named_modules():
        if name.rpartition(".")[2].isdecimal() and block_of(name) == name and "." in name:
            linears = sum(isinstance(x, nn.Linear) for x in module.modules())
            is_declared = isinstance(module, GradientCheckpointingLayer)
            if is_declared or type(module).__name__ in declared or linears >= _LEAST_LINEARS:
                found[name] = module
    runs = {name.rpartition(".")[0] for name in found}
    return {
        f"{run}.{number}": block
        for run in sorted(runs)
        if isinstance(network.get_submodule(run), nn.ModuleList)
        for number, block in network.get_submodule(run).named_children()
    }


def _pass_text(network: nn.Module, tracer: Tracer) -> str:
    """Gives the outermost part of the model that takes text alone."""
    ids, failure = torch.arange(3, 3 + TOKENS)[None], None
    for name, part in network.named_modules():
        if not isinstance(part, PreTrainedModel):
            continue
        given: dict[str, Any] = {"input_ids": ids}
        asked = inspect.signature(part.forward).parameters
        if part.config.is_encoder_decoder and "encoder_outputs" in asked:
            states = torch.randn(1, ENCODER_TOKENS, _encoded_width(part.config))
            encoded = HiddenStates(last_hidden_state=states)
            given = {"decoder_input_ids": ids, "encoder_outputs": encoded}
        elif "input_ids" not in asked:
            continue
        tracer.called.clear()
        try:
            output = part(**given, **{"use_cache": False} if "use_cache" in asked else {})
        except Exception as error:  # it may insist on an image, and hold a part that does not
            failure = failure or error
        else:
            logits = getattr(output, "logits", None)
            if logits is not None and logits.ndim == 3 and logits.shape[1] != TOKENS:
                raise ValueError("it does not predict the token that follows each of its inputs")
            if tracer.traces:
                return name
    raise failure or ValueError("no block of it takes text")


def _find_modules(network: Any, entry: str, blocks: list[str], tracer: Tracer) -> Modules:
    part, names = network.get_submodule(entry), {x: name for name, x in network.named_modules()}
    try:
        embeddings = names[part.get_input_embeddings()]
    except NotImplementedError:  # a model's own code need not say
        embeddings = next(
            x for x in tracer.called if isinstance(network.get_submodule(x), nn.Embedding)
        )
    around = [x for x in tracer.called if all(is_within(block, x) for block in blocks)]
    last = next(x for x in reversed(tracer.called) if hasattr(network.get_submodule(x), "weight"))
    head = names.get(part.get_output_embeddings(), last) if _generates(part) else None
    if head is None and _generates(network):
        raise ValueError("it does not reach the head")
    if head is None:
        base = names[part.base_model]
        return Modules(embeddings, None, entry, base if base in around else entry, entry)
    body = next(x for x in around if not is_within(head, x))
    return Modules(embeddings, head, entry, body, around[around.index(body) - 1])


def _generates(model: Any) -> bool:
    """A model's own code may leave generating to the server."""
    return model.can_generate() or type(model).__name__.endswith("ForCausalLM")


def _multimodal(
    network: nn.Module, blocks: dict[str, nn.Module], text: list[str], tracer: Tracer
) -> Iterator[str]:
    """The largest parts that text leaves idle, outside the text model or with blocks in them."""
    modules = dict(network.named_modules())
    parts = (name for name, x in modules.items() if isinstance(x, PreTrainedModel))
    text_model = [x for x in parts if all(is_within(block, x) for block in text)][-1]
    busy = [*tracer.called, *tracer.used, *text]
    ancestors = {".".join(x.split(".")[:at]) for x in busy for at in range(x.count(".") + 2)}
    for name in (*modules, *(name for name, _ in network.named_parameters())):
        parent = name.rpartition(".")[0]
        if name in ancestors or parent not in ancestors or block_of(name) in text:
            continue
        has_weights = name not in modules or modules[name].state_dict()
        is_tower = any(is_within(block, name) for block in blocks)
        is_apart = is_tower or not is_within(name, text_model)
        if has_weights and is_apart and block_of(name) not in blocks:
            yield name


def _read_stacks(
    network: Any, blocks: dict[str, nn.Module], tracer: Tracer
) -> tuple[list[Blocks], list[BlockKind], dict[str, dict[str, Any]], Paddable]:
    """Also the settings that may hold an MLP's width, and the layers that can be padded."""
    runs = defaultdict(list)
    for name in blocks:
        runs[name.rpartition(".")[0]].append(name)
    paths = {id(section): path for path, section in _sections(network.config, "")}
    text, stacks, sections = set(tracer.traces), [], {}
    kinds: list[BlockKind] = []
    numbers: dict[str, int] = {}
    verdicts: dict[tuple[type, str], list[Role | None]] = defaultdict(list)
    for prefix, names in runs.items():
        config = _config_of(network, prefix)
        path, settings = paths.get(id(config), ""), _settings(config)
        is_text = not text.isdisjoint(names)
        is_vision = not is_text and "vision_config" in path
        for name in names if is_vision else ():
            _pass_patches(blocks[name], tracer)
        traces = [tracer.traces.get(name) or BlockTrace(name, 0) for name in names]
        for trace in (x for x in traces if x.name not in numbers):
            # Several residual streams may lie side by side.
            if is_text and trace.hidden % (stated := settings.get("hidden_size") or 1 << 30) == 0:
                trace.hidden = stated
            kind = block_kind(blocks[trace.name], trace, settings)
            for key, role in _paddable(network, trace, kind):
                verdicts[key].append(role)
            kind = kind if is_text else _in_tower(kind)
            kinds += [kind] * (kind not in kinds)
            numbers[trace.name] = kinds.index(kind)
        hidden = max(x.hidden for x in traces) or settings.get("hidden_size") or 0
        own = [numbers[x.name] for x in traces]
        modality: Any = "text" if is_text else "vision" if is_vision else "other"
        stacks.append(Blocks(prefix, modality, hidden, own, settings))
        if is_text or is_vision:
            sections["" if path == "text_config." else path] = settings
    stacks.sort(key=lambda stack: stack.modality != "text")
    paddable = {key: found[0] for key, found in verdicts.items() if found[0] and all(found)}
    return stacks, kinds, sections, paddable


def _sections(config: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    yield prefix, config
    for key, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            yield from _sections(value, f"{prefix}{key}.")


def read_settings(config: Any) -> dict[str, Settings]:
    found = {}
    for prefix, section in _sections(config, ""):
        inner = {key for key, x in vars(section).items() if isinstance(x, PreTrainedConfig)}
        values = {key: x for key, x in section.to_dict().items() if key not in inner}
        known = {x.name for x in fields(section)} | {*inspect.signature(type(section)).parameters}
        theta = getattr(section, "default_theta", None)
        found[prefix] = Settings(values, sorted(known), dict(section.attribute_map), theta)
    return found


def _config_of(network: nn.Module, name: str) -> Any:
    config = getattr(network.get_submodule(name), "config", None)
    is_config = isinstance(config, PreTrainedConfig)
    return config if is_config else _config_of(network, name.rpartition(".")[0])


def _settings(config: Any) -> dict[str, Any]:
    settings = {key: x for key, x in config.to_dict().items() if not key.endswith("_config")}
    for key in _COMMON_KEYS:
        with suppress(Exception):  # it is absent, or differs from layer to layer
            settings[key] = getattr(config, key)
    return settings


def _pass_patches(block: nn.Module, tracer: Tracer) -> None:
    """A block that refuses the made-up arguments gets no roles, and so stays in 16 bits."""
    with suppress(Exception), tracer:
        hidden = min(x.in_features for x in block.modules() if isinstance(x, nn.Linear))
        patches, rest = tower_inputs(block, hidden)
        block(patches, **rest)


def _in_tower(kind: BlockKind) -> BlockKind:
    groups = {roles.ATTENTION: roles.TOWER_ATTENTION, roles.MLP: roles.TOWER_MLP}
    known = {
        k: x._replace(group=groups[x.group]) for k, x in kind.roles.items() if x.group in groups
    }
    return replace(kind, roles=known, experts={})


def _paddable(
    network: nn.Module, trace: BlockTrace, kind: BlockKind
) -> Iterator[tuple[tuple[type, str], Role | None]]:
    """Each layer of an MLP, with its role if each channel of that MLP is worked on alone."""
    mlps = {path: role for path, role in kind.roles.items() if role.width == "mlp"}
    entangled = {split_expert(x.removeprefix(f"{trace.name}."))[0] for x in trace.entangled}
    spoilt = {x.sublayer for path, x in mlps.items() if x.split == "rows" and path in entangled}
    for path, role in mlps.items():
        stack = path.partition(".E.")[0]
        module = stack if stack in kind.experts else path.replace(".E.", ".0.")
        owner, _, leaf = f"{trace.name}.{module}".rpartition(".")
        yield (type(network.get_submodule(owner)), leaf), None if role.sublayer in spoilt else role


def _with_keys(blueprint: Blueprint, block: str, kind: BlockKind) -> BlockKind:
    """A narrow pair of matrices that no key sizes is no MLP, but a gate of low rank."""

    def keyed(path: str, role: Role) -> Role:
        if role.width != "mlp":
            return role
        stack = path.partition(".E.")[0]
        name = f"{stack}.down_proj" if stack in kind.experts else f"{path}.weight"
        name = f"{block}.{name.replace('.E.', '.0.')}"
        if along := blueprint.along_widths.get(name):
            return role._replace(width_key=along.key)
        hidden = blueprint.blocks[block][0].hidden
        is_narrow = min(blueprint.tensors[name]) < min(NARROW, hidden)
        if is_narrow and role.group in (roles.MLP, roles.SHARED_EXPERTS):
            return role._replace(group=roles.GATES, split="none", width="other")
        return role

    return replace(kind, roles={path: keyed(path, role) for path, role in kind.roles.items()})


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
