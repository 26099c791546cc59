"""The model card, from a record that is fit to be published."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from qconvert.adapters.channels import can_adapt
from qconvert.checkpoint.card import ORIGINAL_CARD_FILE
from qconvert.checkpoint.location import is_spelled_as_hub_id
from qconvert.checkpoint.record import Record
from qconvert.errors import QconvertError
from qconvert.formats.schemes import UNQUANTIZED, WRITTEN
from qconvert.planning.llmcompressor_recipe.file import is_recipe_path
from qconvert.planning.method import SMOOTHING_METHODS
from qconvert.reports import fleet, markdown, serving
from qconvert.reports.text import describe_evidence, describe_shares, search_lines, size
from qconvert.servers.base import Release
from qconvert.servers.versions import parse_server

MARK = "<!-- Written by qconvert. Remove this line, and it will leave the card as it is. -->"

_CARRIED_KEYS = ("license", "license_name", "license_link", "language", "pipeline_tag")
_SENTENCE_TRANSFORMERS = "sentence-transformers"  # the Hub shows how to load a model by this
_FIGURES = {
    "kl_mean": ("Mean KL from the original, in nats", ".4f"),
    "kl_stderr": ("Its standard error", ".4f"),
    "image_kl_mean": ("Mean KL after images", ".4f"),
    "transcript_wer": ("Word error rate against the original's transcripts", ".1%"),
    "cosine_mean": ("Mean cosine to the original's embeddings", ".4f"),
    "cosine_min": ("The lowest cosine", ".4f"),
    "score_error": ("Mean error of a logit", ".3g"),
    "score_spread": ("The spread of the original's logits", ".3g"),
    "rank_agreement": ("Pairs that keep their order", ".1%"),
    "top1_agreement": ("Top-1 agreement", ".1%"),
    "perplexity": ("Perplexity", ".2f"),
    "reference_perplexity": ("The original's perplexity", ".2f"),
    "tokens": ("Tokens of evaluation text", ",.0f"),
}
_SIZES = {"checkpoint": "Size", "source": "The original's size"}


def model_card(record: Record, name: str, original: Mapping[str, Any] | None) -> str:
    """`original` is the metadata of the source's own card, if it has one."""
    options, model = record.options, record.source.model
    is_on_hub = record.has_original and is_spelled_as_hub_id(model)
    scheme = "mixed precision" if options.max_size or options.target_kl else options.scheme
    metadata: dict[str, Any] = {"base_model": model} if is_on_hub else {}
    is_plain = options.scheme == UNQUANTIZED.name
    if options.adapter:  # or `verify` would take the base alone for the original
        metadata["base_model_relation"] = "finetune"
    elif not is_plain:
        metadata["base_model_relation"] = "quantized"
    metadata |= {k: x for k in _CARRIED_KEYS if _is_plain(x := (original or {}).get(k))}
    server = _server(options.server)
    metadata["tags"] = ["compressed-tensors", server.name, "qconvert", scheme.replace(" ", "-")]
    if is_plain:
        metadata["tags"], scheme = metadata["tags"][1:-1], "16-bit weights"
    if (original or {}).get("library_name") == _SENTENCE_TRANSFORMERS:
        metadata["library_name"] = _SENTENCE_TRANSFORMERS
    source = markdown.text(model)
    source = f"[{source}](https://huggingface.co/{model})" if is_on_hub else source
    if options.adapter:
        source += f" with the adapter {markdown.text(options.adapter)} merged"
    cache = "a calibrated fp8" if options.kv_cache == "fp8" else "a 16-bit"
    made = "repaired" if record.repair else "prepared" if is_plain else "quantized"
    opening = (
        f"{source}, {made} by qconvert {markdown.text(record.versions.get('qconvert', ''))}: "
        f"{markdown.text(scheme)} with {cache} KV cache, for {server.product} on "
        f"{markdown.text(options.target)} at tensor-parallel size {options.tp}. "
        "The original's licence applies"
    )
    opening += "." if original is None else f", and [its card]({ORIGINAL_CARD_FILE}) is included."
    parts = [f"# {markdown.text(name)}", opening, *_adapters(record)]
    parts += [*_measured(record.report), *_search(record), *_how_made(record)]
    header = yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True, width=10_000)
    return f"---\n{header}---\n{MARK}\n\n" + "\n\n".join(parts) + "\n"


def _server(recorded: str | None) -> Release:
    """A record may have been edited, or be of a release of qconvert that named no server."""
    try:
        return parse_server(recorded or None)
    except QconvertError:
        return parse_server(None)


def _is_plain(value: object) -> bool:
    values = value if isinstance(value, list) else [value]
    return bool(values) and all(isinstance(x, str) and x.isprintable() for x in values)


def _measured(report: Mapping[str, Any] | None) -> Iterator[str]:
    yield "## Verification"
    if not report:
        yield "This checkpoint has **not been run**. `qconvert verify` runs it."
        return
    execution = report["execution"]
    if execution["native"]:
        how = f"The run was **native**, on {markdown.text(execution['device_name'])}."
    elif execution["device"]:
        where = "a CPU" if execution["device"] == "cpu" else "a GPU"
        how = f"The run was **emulated** on {where}: the target's own kernels were not used."
    else:
        how = "The model was not run."
    if evidence := report.get("evidence"):  # an earlier release recorded none
        how += f" Its evidence: {markdown.text(describe_evidence(list(map(str, evidence))))}."
    target = markdown.text(str(report["target"]))
    yield f"The verdict for {target} at tp {report['tp']} is **{report['verdict']}**. {how}"
    figures, sizes = report["metrics"], report["sizes"]
    rows = [(name, f"{figures[x]:{form}}") for x, (name, form) in _FIGURES.items() if x in figures]
    rows += [(name, size(sizes[x])) for x, name in _SIZES.items() if x in sizes]
    yield markdown.table(("Measure", "Value"), rows, 1)
    if bought := list(serving.capacity_lines(report.get("capacity") or [])):
        yield "Estimated from the sizes of the weights and of the KV cache:"
        yield "\n".join(f"- **{label}** {markdown.text(x)}" for label, x in bought)
    if problems := [x for x in report["findings"] if x["severity"] != "note"]:
        yield "\n".join(f"- **{x['severity']}** {markdown.text(x['message'])}" for x in problems)
    if members := report.get("fleet") or []:
        yield "Those figures are of the GPU that fares worst."
        yield markdown.table(*fleet.members_table(members), 4)
    if costs := fleet.cost_lines(report["plan"]):
        yield fleet.COSTS_TITLE
        yield "\n".join(f"- {markdown.text(x)}" for x in costs)
    terms = report.get("serve_terms")
    if report["serve_command"]:
        yield "## Serve"
        yield from [f"{markdown.text(serving.heading(terms))}:"] if terms else []
    for who, command in fleet.serve_commands(members, report["serve_command"]):
        yield from [f"On {markdown.text(who)}:"] * bool(who)
        yield markdown.code("sh", command)
    yield from map(markdown.text, serving.remarks(terms))
    yield from (
        markdown.text(f"{x['message'][0].upper()}{x['message'][1:]}.")
        for x in report["findings"]
        if x["code"] == "weights-unquantized"
    )
    if (oldest := report.get("oldest_server")) and not (terms and terms["is_doubted"]):
        release = markdown.text(parse_server(str(oldest)).title)
        yield f"On {target}, the oldest release from which all serve it is {release}."
    if shares := describe_shares(report["plan"]):
        yield f"Its linear layers' weights are {markdown.text(shares)}."


def _search(record: Record) -> Iterator[str]:
    if lines := search_lines(record.search):
        yield "## The search for this mix"
        yield "\n".join(f"- {label.capitalize()}: {markdown.text(x)}" for label, x in lines)


def _adapters(record: Record) -> Iterator[str]:
    """A checkpoint that was repaired, or not verified, has no plan on record."""
    options, plan = record.options, (record.report or {}).get("plan") or {}
    is_refined = options.method == "refine" and not options.from_auto
    scheme = WRITTEN.get(options.scheme)
    is_balanced = is_refined and scheme is not None and scheme.format.gains_from_smoothing
    if not plan.get("fits_adapters", not (is_balanced or options.method in SMOOTHING_METHODS)):
        how = "padded" if options.scheme == UNQUANTIZED.name else "moved"
        said = f"Its channels have been {how}, so LoRA adapters of the original do not fit it"
        cure = " as they are. `qconvert adapt ADAPTER --checkpoint CHECKPOINT -o DIR` rewrites one"
        yield f"{said}{cure * can_adapt(record)}."


def _how_made(record: Record) -> Iterator[str]:
    options = record.options
    yield "## Reproduce"
    if record.repair:
        words = ["qconvert", "repair", str(record.repair.get("from")), "--target", options.target]
        server = _server(options.server)
        words += ["--server", str(server)] * (server.name != "vllm")
        yield markdown.code("sh", shlex.join([*words, "--tp", str(options.tp), "-o", "repaired"]))
        return
    keys = {key: value for key, value in vars(options).items() if value}
    keys |= {"method": "auto"} if keys.pop("from_auto", False) else {}
    keys |= {"max_size": f"{options.max_size / 1000}kB"} if options.max_size else {}
    own_files = [options.calibration] if options.calibration else []
    is_own = options.adapter and not is_spelled_as_hub_id(options.adapter)
    own_files += [str(options.adapter)] if is_own else []
    own_files += [options.method] * is_recipe_path(options.method)
    needs = " and ".join(map(markdown.text, own_files))
    needs = needs and f" It needs {needs}, which this repository does not hold."
    yield f"Save this as `reproduce.yaml`, and run `qconvert run reproduce.yaml`.{needs}"
    recipe = {"format": 1, "model": str(record.source), **keys}
    yield markdown.code("yaml", yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True))
