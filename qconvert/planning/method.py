"""The methods that choose codes and scales, and which of them `auto` stands for."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from qconvert.errors import QconvertError
from qconvert.formats.schemes import INT8, Scheme
from qconvert.options import CALIBRATION_SAMPLES, DEFAULT_SEQ_LEN
from qconvert.planning.llmcompressor_recipe.file import is_recipe_path, read_llmcompressor_recipe
from qconvert.planning.llmcompressor_recipe.recipe import LlmcompressorRecipe

OWN_METHODS = ("nearest", "refine")
LLMCOMPRESSOR_METHODS = ("gptq", "awq", "smoothquant", "autoround")
SMOOTHING_METHODS = ("awq", "smoothquant")

# `refine` takes all its samples through a block together.
ONE_WAVE_BYTES, ONE_WAVE_SAMPLES = 3 << 30, 1024
EXPERT_TOKENS_AT_ONCE = 2048  # going back through a layer of experts
RARE_EXPERT_TOKENS = 1024  # that a rarely routed expert is shown
BACKWARD_LENGTH = 512  # the backward pass cuts longer samples into pieces, so as to see several
PRICED_TOKENS = 2048  # enough for one number a matrix, where nothing else is measured
_BACKWARD_TOKENS = range(4096, 8193)
_LARGEST_RANK = 512
_TOKENS_PER_DIRECTION = 16


@dataclass(frozen=True)
class Method:
    """`name` is `recipe` for a user's file of llmcompressor's. `why` is for a choice of `auto`."""

    name: str
    why: str = ""
    recipe: LlmcompressorRecipe | None = None
    distills: bool = field(default=False, repr=False)  # a batch's stored keys hold the repr

    @property
    def rounds_alone(self) -> bool:
        """Whether each matrix is rounded as it is read, with no regard to data."""
        return self.recipe.rounds_alone if self.recipe else self.name == "nearest"

    @property
    def holds_model(self) -> bool:
        """llmcompressor does, wherever it runs the model."""
        return self.name not in OWN_METHODS and not self.rounds_alone

    @property
    def has_scales_per_head(self) -> bool:
        """In an fp8 KV cache."""
        return bool(self.recipe and self.recipe.cache and self.recipe.cache.is_per_head)

    @property
    def wave_share(self) -> float:
        """Distilling holds a second stream of the samples, paused at the widest matrix."""
        return 1 / 4 if self.distills else 1

    @property
    def is_auto(self) -> bool:
        return bool(self.why)

    @property
    def may_give_way(self) -> bool:
        """To `nearest`, if the model cannot be run: the user asked for nothing that runs it."""
        return self.is_auto and not self.distills

    @property
    def balances(self) -> bool:
        """`auto` never does: a server would apply the original's adapters to other channels."""
        return self.name == "refine" and not self.is_auto


NEAREST = Method("nearest")
_SOLVER_ALONE = Method("refine", "its solver alone, so that the original's LoRA adapters fit")


def parse_method(text: str | Path) -> Method | None:
    """None for `auto`."""
    name = str(text).strip().lower().replace("-", "").replace("_", "")
    if name in (*OWN_METHODS, *LLMCOMPRESSOR_METHODS):
        return Method(name)
    if name == "auto":
        return None
    if is_recipe_path(text):
        return Method("recipe", recipe=read_llmcompressor_recipe(Path(text).expanduser()))
    raise QconvertError(
        f"--method cannot be {str(text)!r}",
        f"choose auto, {', '.join(OWN_METHODS + LLMCOMPRESSOR_METHODS)}, "
        "or an llmcompressor recipe's file",
    )


def distilling(asked: Method | None) -> Method:
    """`asked` is None for `auto`."""
    if asked and asked.name != "refine":
        raise QconvertError(
            f"--distill is a setting of a solver that --method {asked.name} does not run",
            "use it with --method auto or refine, or drop it",
        )
    return replace(asked or _SOLVER_ALONE, distills=True)


def default_method(scheme: Scheme) -> Method:
    """docs/methods.md gives the reasons, and docs/benchmarks.md the gains."""
    if scheme.is_sub_byte:
        return _SOLVER_ALONE
    if scheme == INT8:
        return Method("nearest", "the matrices that int8 would damage take fp8, or else 16 bits")
    if scheme.integer_inputs:
        return Method("nearest", "so that LoRA adapters fit; --method refine loses much less")
    if scheme.weights.type == "int":
        return Method("nearest", "8-bit weights lose little; --method refine loses less")
    return Method("nearest", "fp8 loses little; --method refine loses less, and takes longer")


def takes_turns(scheme: Scheme) -> bool:
    """Whether `refine` may turn such weights for the cache's sake.

    Beside 4-bit weights the cache's loss is small. Under one integer scale, a longer row costs all.
    """
    return not (scheme.is_sub_byte or (scheme.per_tensor and scheme.format.gains_from_smoothing))


def varied_rows(samples: int, seq_len: int) -> tuple[int, int]:
    """How many bundled rows `--distill` adds to the user's, and their length.

    The later ones stay unseen, for `verify`.
    """
    return min(samples, CALIBRATION_SAMPLES), min(seq_len, DEFAULT_SEQ_LEN)


def backward_tokens(calibration_tokens: int) -> int:
    return min(max(calibration_tokens // 4, _BACKWARD_TOKENS[0]), _BACKWARD_TOKENS[-1])


def sensitivity_rank(hidden: int, tokens: int, rows: int) -> int:
    """How many directions of a matrix's output gradient `refine` keeps."""
    return max(1, min(hidden // 3, _LARGEST_RANK, tokens // _TOKENS_PER_DIRECTION, rows // 2))
