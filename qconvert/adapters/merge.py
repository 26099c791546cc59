"""A model with an adapter merged into it, as a view: each tensor is summed when it is read."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

from qconvert import rules
from qconvert.adapters.changes import Changes, Lora, read_changes, vocabulary_tensors
from qconvert.adapters.names import Model
from qconvert.adapters.read import Adapter, adapter_files, tokenizer_files
from qconvert.adapters.settings import MERGE_WITH_PEFT
from qconvert.adapters.sums import Sum, Term
from qconvert.checkpoint.arrangement import Piece
from qconvert.checkpoint.borrowed_files import with_trained_files
from qconvert.checkpoint.json_files import json_bytes
from qconvert.checkpoint.quantization.quantized_source import decode_source
from qconvert.checkpoint.read import Checkpoint, Merge
from qconvert.errors import QconvertError
from qconvert.findings import Finding
from qconvert.formats.schemes import FLOAT_DTYPES
from qconvert.models.experts import as_stacked, orientation
from qconvert.models.layout import Layout
from qconvert.models.names import Naming, Place
from qconvert.models.roles import GATED
from qconvert.models.sections import with_values
from qconvert.planning.source_model import read_original

_CUTS = {"Chunk", "Split"}


def merged(base: Checkpoint, adapter: Adapter) -> Checkpoint:
    """It stands for the folder that peft would save. Only headers are read here."""
    if adapter.channels is not None:
        message = f"`qconvert adapt` has rewritten {adapter.name} for a checkpoint's channels"
        raise QconvertError(message, "give the adapter as it was trained")
    _, layout = read_original(base)
    source = decode_source(base)
    naming = Naming(layout.blueprint, source.specs)
    shapes = {naming.neutral(name): spec.shape for name, spec in source.specs.items()}
    model = Model(base.name, naming, shapes)
    changes = read_changes(adapter, model)
    storage = _Storage(source, model, adapter)
    is_untied = _share_or_untie(changes, adapter, layout, storage)
    sums = storage.sums(changes)
    config = _untied(source.config) if is_untied else source.config
    if changes.vocabulary:
        _check_resized(changes, adapter, model, storage)
        config = with_values(config, {"vocab_size": changes.vocabulary})
    # transformers builds the model from the file.
    made = {} if config is source.config else {"config.json": json_bytes(config)}
    own_files = tokenizer_files(adapter.location)
    notes = tuple(_notes(adapter, len(sums), is_untied, changes.vocabulary, own_files))
    return source.with_tensors({name: x.derived() for name, x in sums.items()}).as_merged(
        Merge(base, adapter.location, adapter_files(adapter.location), notes),
        with_trained_files(base.location, adapter.location, own_files, made),
        config,
        {name: x.name for name, x in sums.items()},
    )


class _Storage:
    """Where each tensor of the model lies on disk."""

    def __init__(self, source: Checkpoint, model: Model, adapter: Adapter) -> None:
        self.source, self.model, self.adapter = source, model, adapter
        self.places = {x: place for x in source.specs if (place := model.naming.place(x))}
        self.whole = {x.name: name for name, x in self.places.items() if self._is_as_named(x)}
        self.copied_from: dict[str, str] = {}  # a head that is stored anew, and its embeddings
        self.holders: dict[str, list[str]] = defaultdict(list)
        stacks: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, place in self.places.items():
            for target in place.targets:
                self.holders[target].append(name)
            if len(source.specs[name].shape) == 3 and (x := as_stacked(model.naming, place)):
                stacks[x.module][name] = x
        self.pieces = dict(x for layer in stacks.values() for x in self._pieces(layer))

    def sums(self, changes: Changes) -> dict[str, Sum]:
        sums: dict[str, Sum] = {}

        def sum_of(stored: str, key: str) -> Sum:
            name = self.copied_from.get(stored, stored)
            kinds = {self.source.specs[name].dtype, self.adapter.specs[key].dtype}
            if len(kinds) > 1 and not kinds <= set(FLOAT_DTYPES):
                raise self._unplaced(key, f"has another type than {name}")
            return sums.setdefault(stored, Sum(self.source, name, self.adapter))

        for name, saved in changes.saved.items():
            sum_of(self._whole(name, saved.key), saved.key).saved = saved.key
        for name, saved in changes.tokens.items():
            sum_of(self._whole(name, saved.key), saved.key).tokens = saved
        for lora in changes.loras.values():
            for stored, term in self._terms(lora):
                sum_of(stored, lora.a).terms.append(term)
            if lora.bias:
                bias = self.whole.get(f"{lora.name.removesuffix('weight')}bias")
                if bias is None:
                    message = f"{lora.bias} in {self.adapter.name} adds a bias to a layer of none"
                    raise QconvertError(message, "such an adapter (lora_bias) cannot be merged")
                sum_of(bias, lora.bias).biases.append(lora)
        for stored, name in self.copied_from.items():
            sums.setdefault(stored, Sum(self.source, name, self.adapter))
        return sums

    def _is_as_named(self, place: Place) -> bool:
        """transformers may transpose or permute a tensor, and keep its name."""
        return place.rule is None or place.name not in place.targets

    def _whole(self, name: str, key: str) -> str:
        if name in self.whole:
            return self.whole[name]
        saved = self.adapter.specs[key].shape
        same = [x for x in self.holders.get(name, ()) if self.source.specs[x].shape == saved]
        if len(same) == 1 and self.model.stack(name) and saved[1] != saved[2]:
            return same[0]
        raise self._unplaced(key, f"is of {name}, which {self.source.name} stores in another form")

    def _terms(self, lora: Lora) -> Iterator[tuple[str, Term]]:
        for part in self.model.parts(lora.name):
            term = Term(lora, part.rows, part.item)
            if piece := self.pieces.get(part.name):
                yield piece.whole, term._replace(piece=piece)
            elif part.name in self.whole or lora.is_transposed:
                yield self._whole(part.name, lora.a), term
            else:
                yield from self._cut_or_joined(term)

    def _cut_or_joined(self, term: Term) -> Iterator[tuple[str, Term]]:
        """transformers may cut the rows of a stored matrix into layers, or join several in one."""
        name, blueprint = term.lora.name, self.model.naming.blueprint
        holders = sorted(self.holders.get(name, ()), key=lambda x: self.places[x].branch)
        first = self.places[holders[0]] if holders else None
        steps = (
            blueprint.renamings[first.rule].operations if first and first.rule is not None else []
        )
        done, start = {step for step, axes in steps if not any(axes)}, 0
        if first and len(steps) == len(done) == len(holders) == 1 and done <= _CUTS:
            before = first.targets[: first.targets.index(name)]
            start = sum(blueprint.tensors[x][0] for x in before)
            yield holders[0], term._replace(start=start)
        elif len(steps) == 1 and done == {"Concatenate"}:
            for stored in holders:
                stop = start + self.source.specs[stored].shape[0]
                yield stored, term._replace(rows=slice(start, stop))
                start = stop
        else:
            yield self._whole(name, term.lora.a), term

    def _pieces(self, layer: dict[str, Any]) -> Iterator[tuple[str, Piece]]:
        is_transposed = bool(orientation(self.source, layer))  # `read_original` has checked it
        for name, x in layer.items():
            count = self.source.specs[name].shape[0]
            for at, part in enumerate(x.parts):
                for item in range(count):
                    place = at, len(x.parts), x.is_interleaved, item, count
                    yield (
                        f"{x.module}.{item}.{GATED[part]}.weight",
                        Piece(name, is_transposed, *place),
                    )

    def _unplaced(self, key: str, what: str) -> QconvertError:
        return QconvertError(f"{key} in {self.adapter.name} {what}", MERGE_WITH_PEFT)


def _share_or_untie(changes: Changes, adapter: Adapter, layout: Layout, storage: _Storage) -> bool:
    """Whether a tied head gets a tensor of its own, since training gave it other values.

    peft would add a LoRA of either to both, which is not the model that was trained.
    """
    blueprint, settings = layout.blueprint, adapter.settings
    table, head = f"{blueprint.modules.embeddings}.weight", f"{blueprint.modules.head}.weight"
    is_tied = blueprint.tied.get(head) == table or blueprint.tied.get(table) == head
    changed = {*changes.loras, *changes.saved, *changes.tokens}
    for pair in (x for x in blueprint.tied.items() if not (is_tied and {*x} == {table, head})):
        for name in (x for x in changed.intersection(pair) if len(blueprint.tensors[x]) > 1):
            message = f"{adapter.name} changes {name}, which is tied: {' and '.join(pair)} are one"
            raise QconvertError(message, MERGE_WITH_PEFT)
        for name in changes.saved.keys() & set(pair) - storage.whole.keys():
            changes.saved.setdefault(pair[name == pair[0]], changes.saved.pop(name))
    if not is_tied or changed.isdisjoint((table, head)):
        return False
    own = {x: saved for x in (table, head) if (saved := changes.saved.get(x))}
    shared = next((x for x in own.values() if not x.is_copy), None)
    copies = {name: x for name, x in own.items() if x.is_copy}
    has_own_rows = head in changes.tokens
    is_apart = bool(copies or {table, head} & changes.loras.keys())
    if settings.ensure_weight_tying and (table in copies or table in changes.loras):
        # The head's tensors are then the same parameters again.
        is_apart, shared, copies = False, copies.get(table, shared), {}
        changes.loras.pop(head, None)
    if table in changes.tokens and not has_own_rows:
        changes.tokens[head] = changes.tokens[table]
    for name in (table, head):
        if saved := copies.get(name, shared):
            changes.saved[name] = saved
    if not (is_apart := is_apart or has_own_rows):
        if table in changes.loras:  # a second copy on disk must stay equal
            changes.loras[head] = replace(changes.loras[table], name=head)
        for name in {table, head} - storage.whole.keys():
            for kind in (changes.loras, changes.saved, changes.tokens):
                kind.pop(name, None)
        return False
    first = storage.whole.get(table) or storage.whole[head]
    for name, stored in ((table, layout.embedding_tensor), (head, f"{layout.head}.weight")):
        if name not in storage.whole:
            storage.whole[name], storage.copied_from[stored] = stored, first
    return is_apart


def _untied(config: Mapping[str, Any]) -> dict[str, Any]:
    untied = deepcopy(dict(config))
    for section in (untied, untied.get("text_config")):
        if isinstance(section, dict):
            section["tie_word_embeddings"] = False
    return untied


def _check_resized(changes: Changes, adapter: Adapter, model: Model, storage: _Storage) -> None:
    for name in vocabulary_tensors(model) & storage.whole.keys():
        saved = changes.saved.get(name)
        if not saved or adapter.specs[saved.key].shape[0] != changes.vocabulary:
            raise QconvertError(
                f"{adapter.name} was trained with {changes.vocabulary:,} tokens, but does not "
                f"hold a {name} of that size",
                "train it with both the embeddings and the head in modules_to_save",
            )


def _notes(
    adapter: Adapter, count: int, is_untied: bool, vocabulary: int | None, files: list[str]
) -> Iterator[Finding]:
    facts = [f"{adapter.name} is merged into {count} tensors"]
    facts += ["the head is untied, since training set it apart from the embeddings"] * is_untied
    facts += [f"the vocabulary has {vocabulary or 0:,} rows"] * bool(vocabulary)
    facts += [f"its own {', '.join(files)} replace the base's"] * bool(files)
    yield rules.finding("adapter-merged", "--adapter", "; ".join(facts))
