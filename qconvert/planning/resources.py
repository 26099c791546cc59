"""The memory and disk that a run of `quantize` needs on this machine. Both are estimates."""

from collections import Counter
from dataclasses import dataclass

from qconvert.checkpoint.quantization.quantized_source import decoded_from
from qconvert.models.layout import Linear
from qconvert.planning.method import (
    BACKWARD_LENGTH,
    EXPERT_TOKENS_AT_ONCE,
    ONE_WAVE_BYTES,
    PRICED_TOKENS,
    RARE_EXPERT_TOKENS,
    backward_tokens,
    sensitivity_rank,
)
from qconvert.planning.plan import Plan

_GIB = 1 << 30
_ROUNDING_BYTES = int(0.16 * _GIB)  # numpy, the compiler, and each thread's pieces
_DECODING_BYTES = int(0.4 * _GIB)  # torch, for a source in fp8
_RUNTIME_BYTES = int(1.1 * _GIB)  # with transformers, a tokenizer and a chunk of logits
_BYTES_TO_SEARCH = 3 * 4 * 8  # for each row's group in the solver: three fp32 copies, eight tries
_WAVE_BYTES = _GIB
_RESIDENT_BYTES = 2 * _GIB


@dataclass(frozen=True)
class Needs:
    memory: int
    disk: int
    download: int


def estimate_needs(plan: Plan, tokens: int, verifies: bool) -> Needs:
    """`tokens` is the most that calibration reads."""
    specs, layout = plan.source.specs, plan.layout
    blocks: Counter[tuple[bool, int]] = Counter()
    for linear in layout.linears.values():
        if not linear.expert:  # one expert is in memory at a time
            blocks[linear.stack.is_tower, linear.layer] += specs[f"{linear.name}.weight"].nbytes
    block = max(blocks.values())
    phases = [_ROUNDING_BYTES + _decoding_bytes(plan)]
    if plan.needs_calibration:
        copies = 6 if layout.experts else 3  # as `Model.waves` counts them
        paused = min(_WAVE_BYTES, copies * 2 * tokens * layout.decoder.hidden)
        phases.append(_RUNTIME_BYTES + block + 3 * paused // 2)
    if plan.method.name == "refine" or plan.budget:
        phases.append(_RUNTIME_BYTES + _refining_bytes(plan, tokens))
    elif plan.prices_int8:
        phases.append(_RUNTIME_BYTES + _backward_bytes(plan, min(tokens, PRICED_TOKENS)))
    if plan.method.holds_model:  # on a CPU in fp32
        weights = sum(spec.size for spec in specs.values())
        phases.append(_RUNTIME_BYTES + 4 * weights + _refining_bytes(plan, tokens))
    if verifies:  # comparing holds both heads and three forms of a block; generating, some blocks
        table = specs.get(layout.embedding_tensor)  # a draft may use its target's
        head = table.nbytes if table else 0
        resident = min(_RESIDENT_BYTES, plan.source.nbytes)
        phases.append(_RUNTIME_BYTES + head + max(head + 3 * block, resident))
    download = plan.source.bytes_to_download
    return Needs(max(phases), work_bytes(plan, tokens) + download, download)


def work_bytes(plan: Plan, tokens: int) -> int:
    """The disk that the output and the method's own files take together."""
    output = max(plan.output_bytes, plan.max_size or 0)
    if plan.budget and plan.kl_target:  # one checkpoint in each scheme, and a mix of them
        sizes = ([size for x, size in own.items() if x] for own in plan.budget.sizes.values())
        in_8_bits = plan.budget.fixed + sum(map(max, sizes))
        rounded = plan.budget.least + in_8_bits * (in_8_bits > plan.budget.least)
        output = rounded + max(output, in_8_bits)
    if plan.method.name != "refine" and not plan.budget:
        return output
    decoder, backward = plan.layout.decoder, min(tokens, backward_tokens(tokens))
    sensitivities = sum(
        2 * x.rows * sensitivity_rank(x.stack.hidden, _routed(plan, x, backward), x.rows)
        for x in plan.layout.linears.values()
    )
    output += 3 * 2 * tokens * decoder.hidden * plan.method.distills  # the points to resume from
    return max(output, 2 * decoder.layers * backward * decoder.hidden) + sensitivities


def _decoding_bytes(plan: Plan) -> int:
    """Tensors that are worked out whole, a few at a time."""
    source = plan.source
    return _DECODING_BYTES * bool(decoded_from(source.unmerged)) + 4 * source.largest_derived


def _routed(plan: Plan, linear: Linear, tokens: int) -> int:
    if linear.expert is None:
        return tokens
    active = plan.layout.decoder.settings.get("num_experts_per_tok")
    return tokens * (active if isinstance(active, int) else 1) // max(1, plan.layout.experts)


def _refining_bytes(plan: Plan, tokens: int) -> int:
    """The larger pass: back through a block, or rounding one while the samples wait."""
    layout = plan.layout
    tokens = min(
        tokens, int(ONE_WAVE_BYTES * plan.method.wave_share) // (6 * layout.decoder.hidden)
    )
    held: Counter[int] = Counter()
    solving = 0
    for first, *rest in layout.fused_groups.values():
        held[first.layer] += (
            2 * first.columns * min(_routed(plan, first, tokens), 4 * first.columns)
        )
        if first.expert is not None:
            held[first.layer] += first.columns * RARE_EXPERT_TOKENS  # for half of the experts
        weights = first.columns * sum(x.rows for x in (first, *rest))
        group = plan.schemes[first.name].searched_group if first.name in plan.schemes else 0
        searching = _BYTES_TO_SEARCH * group * weights // first.columns
        own = 4 * first.columns**2 + 16 * weights + searching
        solving = max(solving, 12 * first.columns**2, own)
    rounding = 6 * tokens * layout.decoder.hidden + max(held.values()) + solving
    rounding += _distilling_bytes(plan, tokens) if plan.method.distills else 0
    return max(rounding, _backward_bytes(plan, backward_tokens(tokens)))


def _distilling_bytes(plan: Plan, tokens: int) -> int:
    """The original's inputs of a block, the student's of its widest matrix, and a fit's copies."""
    groups = [x for x in plan.layout.fused_groups.values() if x[0].expert is None]
    inputs: Counter[int] = Counter()
    for first, *_ in groups:
        inputs[first.layer] += first.columns
    widest = max((x[0].columns for x in groups), default=0)
    largest = max((x[0].columns * sum(y.rows for y in x) for x in groups), default=0)
    held = max(inputs.values(), default=0) + 2 * widest + 4 * plan.layout.decoder.hidden
    return 2 * tokens * held + 12 * largest


def _backward_bytes(plan: Plan, tokens: int) -> int:
    graph: Counter[int] = Counter()
    for first, *rest in plan.layout.fused_groups.values():
        sides = first.columns + sum(x.rows for x in (first, *rest))
        at_once = BACKWARD_LENGTH if first.expert is None else EXPERT_TOKENS_AT_ONCE
        graph[first.layer] += sides * (
            2 * _routed(plan, first, tokens) + 8 * _routed(plan, first, at_once)
        )
    return plan.source.specs[plan.layout.embedding_tensor].nbytes + max(graph.values())
