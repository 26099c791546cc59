"""adapter_config.json: whether an adapter is a sum of low rank, and how each module's is scaled."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import regex

from qconvert.checkpoint.json_files import Malformed, typed
from qconvert.errors import QconvertError, failing_as

MERGE_WITH_PEFT = "merge it with peft's merge_and_unload, and quantize the saved model"

_PATTERN_SECONDS = 1
_KNOWS_STACKS_SINCE = (0, 19)
# These starts leave the model's weights as they are. The others take the adapter out of them.
_PLAIN_STARTS = ("gaussian", "eva", "orthogonal", "mica", "nora")
_UNMERGEABLE = {
    "alora_invocation_tokens": "it acts only after certain tokens",
    "arrow_config": "it chooses among adapters for each token",
    "layer_replication": "it adds layers to the model",
    "use_qalora": "it acts on pooled inputs",
    "use_bdlora": "its factors are block-diagonal",
    "kasa_config": "it was trained on truncated weights",
    "monteclora_config": "its factors are sampled",
    "megatron_config": "it was trained on Megatron's layers",
}
_SERVE_APART = ("alora_invocation_tokens", "arrow_config")


@dataclass(frozen=True)
class Settings:
    """The fields have peft's names. Its modules are named as the adapter's tensors spell them."""

    file: str
    r: int
    lora_alpha: float
    rank_pattern: dict[str, int]
    alpha_pattern: dict[str, float]
    use_rslora: bool
    use_dora: bool
    lora_bias: bool
    fan_in_fan_out: bool
    ensure_weight_tying: bool
    target_modules: str | list[str]
    exclude_modules: str | list[str]
    target_parameters: list[str]
    modules_to_save: list[str]
    trainable_token_indices: list[int] | dict[str, list[int]]
    takes_every_layer: bool
    swaps_experts: bool  # the peft that saved it took every stack for `[experts, in, out]`
    base_model_name_or_path: str
    revision: str

    def rank(self, module: str) -> int:
        return int(self._by_pattern(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        rank, alpha = (
            self.rank(module),
            self._by_pattern(self.alpha_pattern, module, self.lora_alpha),
        )
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool:
        is_left = self._names(self.exclude_modules, module) or self.saves(module)
        return self._names(self.target_modules, module) and not is_left

    def targets_parameter(self, name: str) -> bool:
        return self._names(self.target_parameters, name)

    def saves(self, module: str) -> bool:
        """Whether it has a copy of its own. peft takes any end of a name for the whole."""
        steps = module.split(".")
        owners = (".".join(steps[:end]) for end in range(1, len(steps) + 1))
        return any(owner.endswith(tuple(self.modules_to_save)) for owner in owners)

    def tokens_of(self, module: str) -> list[int] | None:
        given = self.trainable_token_indices
        if isinstance(given, list):
            return given or None
        return next((rows for end, rows in given.items() if module.endswith(end)), None)

    def _names(self, given: str | list[str], name: str) -> bool:
        if isinstance(given, str):
            return self._matches(given, name)
        return any(f".{name}".endswith(f".{end}") for end in given)

    def _by_pattern(self, values: Mapping[str, float], module: str, default: float) -> float:
        found = (x for key, x in values.items() if self._matches(rf"(.*\.)?({key})", module))
        return next(found, default)

    def _matches(self, pattern: str, name: str) -> bool:
        message = f"{self.file} has the pattern {pattern!r:.80}, which cannot be used"
        with failing_as(message, "correct it", regex.error, TimeoutError):
            return regex.fullmatch(pattern, name, timeout=_PATTERN_SECONDS) is not None


def parse_settings(content: Mapping[str, Any], file: str) -> Settings:
    _refuse_other_kinds(content, file)
    with failing_as(f"{file} is not as peft writes it", "correct it", Malformed):
        flags = ("use_rslora", "use_dora", "lora_bias", "fan_in_fan_out", "ensure_weight_tying")
        switches: dict[str, Any] = {key: typed(content, key, bool, False) for key in flags}
        ranks, alphas = (typed(content, x, dict, {}) for x in ("rank_pattern", "alpha_pattern"))
        return Settings(
            file,
            r=_rank("r", content.get("r", 8)),
            lora_alpha=_number("lora_alpha", content.get("lora_alpha", 8)),
            rank_pattern={key: _rank("rank_pattern", x) for key, x in ranks.items()},
            alpha_pattern={key: _number("alpha_pattern", x) for key, x in alphas.items()},
            target_modules=_pattern_or_names(content, "target_modules"),
            exclude_modules=_pattern_or_names(content, "exclude_modules"),
            target_parameters=_list(content, "target_parameters", str),
            modules_to_save=_list(content, "modules_to_save", str),
            trainable_token_indices=_tokens(content),
            takes_every_layer=content.get("layers_to_transform") in (None, []),
            swaps_experts=_is_before(content.get("peft_version"), _KNOWS_STACKS_SINCE),
            base_model_name_or_path=typed(content, "base_model_name_or_path", str, ""),
            revision=typed(content, "revision", str, ""),
            **switches,
        )


def _refuse_other_kinds(content: Mapping[str, Any], file: str) -> None:
    if (kind := content.get("peft_type")) != "LORA":
        message = f"{file} has peft_type {kind!r:.40}, and qconvert takes only LORA"
        raise QconvertError(message, f"if it can be merged, {MERGE_WITH_PEFT}")
    for key in (x for x in _UNMERGEABLE if content.get(x)):
        apart = "quantize its base with --method auto, and load the adapter beside that"
        message = f"{file} sets {key}, so it is no plain sum with the weights: {_UNMERGEABLE[key]}"
        raise QconvertError(message, apart if key in _SERVE_APART else MERGE_WITH_PEFT)
    start = content.get("init_lora_weights")
    if isinstance(start, str) and start.lower() not in _PLAIN_STARTS:
        raise QconvertError(
            f"{file} has init_lora_weights {start!r:.40}, so it was trained on changed weights",
            "save it with peft's path_initial_model_for_weight_conversion, which gives a plain "
            f"LoRA; or {MERGE_WITH_PEFT}",
        )


def _is_before(version: object, release: tuple[int, int]) -> bool:
    """Early releases noted none."""
    found = regex.match(r"(\d{1,9})\.(\d{1,9})", str(version))
    return not found or (int(found[1]), int(found[2])) < release


def _rank(key: str, value: Any) -> int:
    if type(value) is not int or not 0 < value < 2**31:
        raise Malformed(f"{key} has {value!r:.40}, which is no rank")
    return value


def _number(key: str, value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < 2**63:
        raise Malformed(f"{key} has {value!r:.40}, which is no usable number")
    return value


def _list(content: Mapping[str, Any], key: str, kind: type) -> list[Any]:
    values = typed(content, key, list, [])
    if any(type(x) is not kind for x in values):
        raise Malformed(f"{key} holds something that is not of type {kind.__name__}")
    return values


def _pattern_or_names(content: Mapping[str, Any], key: str) -> str | list[str]:
    return content[key] if isinstance(content.get(key), str) else _list(content, key, str)


def _tokens(content: Mapping[str, Any]) -> list[int] | dict[str, list[int]]:
    if isinstance(given := content.get(key := "trainable_token_indices"), dict):
        return {module: _list(given, module, int) for module in given}
    return _list(content, key, int)
