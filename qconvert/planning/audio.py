"""What a model that takes audio may be given when it is calibrated without any."""

from collections.abc import Iterable, Iterator

from qconvert import rules
from qconvert.errors import QconvertError
from qconvert.findings import Finding
from qconvert.formats.schemes import Scheme
from qconvert.models.layout import Layout
from qconvert.planning.method import Method
from qconvert.servers.deployment import Audio, Deployment
from qconvert.servers.vllm.launch import NO_AUDIO_FLAG

NEAREST_WITHOUT_AUDIO = Method("nearest", "without audio, refine would have nothing to learn from")


def audio_status(layout: Layout, is_given: bool, is_not_served: bool) -> Audio:
    if is_not_served and layout.blueprint.encoded:
        raise QconvertError("--without-audio: this model takes nothing but audio", "drop that flag")
    if is_given or not layout.blueprint.takes_audio:
        return "covered"
    return "not served" if is_not_served else "missing"


def needs_audio(what: str, instead: str, layout: Layout) -> QconvertError:
    hint = f"give recordings with --calibration, or {instead}"
    if not layout.blueprint.encoded:
        hint += "; if the server will be sent no audio, pass --without-audio"
    return QconvertError(f"{what}, and this model takes audio, but no audio was given", hint)


def check_audio(
    layout: Layout, schemes: Iterable[Scheme], deployment: Deployment, method: Method
) -> Iterator[Finding]:
    """Refuses a scale that would be calibrated without audio: audio may lie beyond its range."""
    if deployment.audio == "not served":
        message = "it is calibrated without audio, so the server must refuse audio"
        fix = f"serve with {NO_AUDIO_FLAG}"
        yield rules.finding("audio-not-calibrated", "--without-audio", message, fix)
    if deployment.audio != "missing":
        return
    if scheme := next((x for x in schemes if x.calibrates_inputs), None):
        what = f"{scheme.name} needs a calibrated scale for each layer's input"
        raise needs_audio(what, "use --scheme nvfp4a16 or fp8-dynamic", layout)
    if deployment.fp8_kv:
        raise needs_audio("an fp8 KV cache needs calibrated scales", "use --kv-cache none", layout)
    if layout.blueprint.encoded and not method.rounds_alone:
        asked = "--distill" if method.distills else f"--method {method.name}"
        raise needs_audio(f"{asked} learns from data", f"drop {asked}", layout)
    message = "no audio was given, so no scale depends on it, and the KV cache stays in 16 bits"
    message += f"; {method.name} sees only text" * (not method.rounds_alone)
    yield rules.finding("audio-not-calibrated", "--calibration", message)
