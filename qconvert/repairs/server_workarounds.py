"""What is changed only because the release of vLLM would fail on it."""

from pathlib import Path

from qconvert.checkpoint.quantization.config import without
from qconvert.checkpoint.tokenizer_config import SETTINGS_FILE, respell_tokenizer
from qconvert.planning.unquantized.output import cache_form
from qconvert.repairs.state import RepairState
from qconvert.servers.deployment import Deployment
from qconvert.servers.loaders.tensors import stopping_tensors
from qconvert.servers.releases.misread_files import spelled_for
from qconvert.servers.vllm.loader import read_layout
from qconvert.servers.vllm.workarounds import fp8_cache_fault, kv_scale_kinds


def cache_choice(state: RepairState, kv_cache: str, deployment: Deployment) -> str:
    """`auto` becomes `none` where the release does not serve an fp8 cache rightly.

    A doubt about the machine, such as whether a CPU has AVX-512, takes no cache away.
    """
    if kv_cache != "auto":
        return kv_cache
    config, layout = without(state.checkpoint.config), state.layout
    for member in deployment.members:
        if state.schemes:
            fault = fp8_cache_fault(config, layout, member)
        else:
            fault = cache_form(config, layout, member).fault
        if fault and (fault.severity == "error" or fault.where != member.target.name):
            return "none"
    return kv_cache


def _kinds(state: RepairState, deployment: Deployment) -> tuple[str, ...]:
    config, layout = without(state.checkpoint.config), state.layout
    if state.schemes:
        return kv_scale_kinds(config, layout, deployment)
    return cache_form(config, layout, deployment).kinds


def suit_release(state: RepairState, deployment: Deployment, folder: Path) -> None:
    """`folder` holds the side files. config.json is respelled as it is written."""
    config, server = state.checkpoint.config, deployment.server
    queries = [name for name in state.checkpoint.specs if name.endswith(".q_scale")]
    if queries and "q" not in _kinds(state, deployment):
        state.change({}, queries)
        state.changed.append(f"removed the scales of queries, which {server.title} does not take")
    if spare := stopping_tensors(state.view, state.layout, server):
        state.change({}, spare)
        state.layout = read_layout(state.view)
        state.note(f"dropped tensors that nothing uses, and that stop {server.title}", spare)
    if spelled_for(config, server) != config:
        state.changed.append("respelled config.json, so that older libraries read it")
    if keys := respell_tokenizer(folder):
        state.changed.append(f"respelled {', '.join(keys)} in {SETTINGS_FILE} for transformers 4")
