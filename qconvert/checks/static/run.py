"""All that can be told from the config, the headers and the scales. Imports no torch."""

from dataclasses import dataclass

from qconvert import rules
from qconvert.checkpoint.quantization.declared import InvalidConfig, UnknownFormat
from qconvert.checkpoint.quantization.quantized_source import declared_method
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.contents import Contents, by_stored_names, in_its_terms, read_contents
from qconvert.checks.pooling.files import check_head
from qconvert.checks.reference.config import check_new_keys
from qconvert.checks.static.expert_blocks import check_blocks
from qconvert.checks.static.files import check_files
from qconvert.checks.static.generation_settings import check_generation_file
from qconvert.checks.static.inventory import check_inventory, check_share
from qconvert.checks.static.kv_cache import check_kv_scales
from qconvert.checks.static.quantization_kind import check_declaration
from qconvert.checks.static.scales import check_fused_scales, check_scales
from qconvert.checks.static.shards import check_shards
from qconvert.checks.static.side_files import SideFiles, read_side_files
from qconvert.checks.static.tensors import check_tensors
from qconvert.checks.static.transforms import check_matrices
from qconvert.checks.static.unexpected_tensors import check_wrappers
from qconvert.findings import Finding, has_error
from qconvert.models.blueprint import UnsupportedLayout
from qconvert.models.completeness import check_complete, check_guessed
from qconvert.models.config_limits import check_limits
from qconvert.models.lookup import InvalidModel
from qconvert.servers.base import Release
from qconvert.servers.vllm.versions import NEWEST


@dataclass(frozen=True)
class StaticResult:
    """`contents` is None if the checkpoint could not be understood; a finding says why."""

    contents: Contents | None
    findings: list[Finding]
    files: SideFiles

    @property
    def method(self) -> str | None:
        """The `quant_method` of its config, or of the file of a tool that writes one."""
        contents = self.contents
        in_file = contents and (contents.schemes or contents.kv_strategy) and contents.dialect.name
        return declared_method(self.files.checkpoint.config) or in_file or None


def check_static(
    checkpoint: Checkpoint, kv_cache_dtype: str, server: Release = NEWEST
) -> StaticResult:
    files = read_side_files(checkpoint)
    findings = [
        *check_shards(checkpoint),
        *check_files(files),
        *check_generation_file(files, server),
    ]
    if not checkpoint.config.keys() & {"model_type", "speculators_config"}:
        message = "config.json has no model_type, so a server cannot tell what to build"
        findings.append(rules.finding("config-invalid", "model_type", message))
    if absurd := list(check_limits(checkpoint.config, allows_none=True)):
        return StaticResult(None, [*absurd, *findings], files)
    findings += [*check_inventory(checkpoint), *check_new_keys(checkpoint.config)]
    findings += [*check_wrappers(checkpoint), *check_scales(checkpoint)]
    if misshapen := list(check_blocks(checkpoint)):
        return StaticResult(None, [*findings, *misshapen], files)
    try:
        contents = read_contents(checkpoint, server)
    except (InvalidConfig, UnknownFormat, UnsupportedLayout) as error:
        code, what = "format-unknown", "qconvert cannot run this checkpoint"
        if isinstance(error, InvalidConfig):
            code, what = "config-invalid", "a server refuses the quantization config"
        elif isinstance(error, InvalidModel):
            code, what = "config-invalid", "a server cannot start"
        why = rules.finding(code, "config.json", f"{what}: {error}")
        return StaticResult(None, [*findings, *check_declaration(checkpoint), why], files)
    findings += by_stored_names(check_complete(contents.checkpoint, contents.layout), contents)
    findings += in_its_terms(check_tensors(contents), contents)
    findings += check_matrices(contents)
    if not has_error(findings):  # it needs every global scale to be there, and positive
        findings += in_its_terms(check_fused_scales(contents), contents)
    findings += in_its_terms(check_kv_scales(contents, kv_cache_dtype), contents)
    findings += [*check_head(contents), *check_share(contents)]
    findings += () if has_error(findings) else check_guessed(contents.layout)
    return StaticResult(contents, findings, files)
