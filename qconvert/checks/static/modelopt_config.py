"""ModelOpt writes its config twice. vLLM and SGLang read config.json, others the other file."""

from collections.abc import Iterator

from qconvert import rules
from qconvert.checkpoint.quantization.declared import InvalidConfig, UnknownFormat
from qconvert.checkpoint.quantization.dialects import parse_raw
from qconvert.checks.contents import Contents, without_passed_over
from qconvert.findings import Finding
from qconvert.servers.interface import server_of


def check_second_config(contents: Contents) -> Iterator[Finding]:
    if (file := contents.dialect.config_file) and (difference := _difference(contents)):
        message = f"{contents.server.product} follows config.json, but {file} {difference}"
        yield rules.finding("quantization-configs-differ", file, message)


def _difference(contents: Contents) -> str | None:
    checkpoint, layout = contents.checkpoint, contents.layout
    try:
        if not (raw := contents.dialect.read_config_file(checkpoint.location)):
            return None
        declared = parse_raw(raw)
        declared = declared.dialect.completed(declared, checkpoint.stored)
    except (InvalidConfig, UnknownFormat) as error:
        return f"does not say the same: {error}"
    by_file = server_of(contents.server).module_schemes(layout, declared)
    schemes = without_passed_over(
        checkpoint, layout, by_file, contents.server, declared.skips_plain
    )
    for module in (*layout.linears, *layout.other_matrices):
        if (scheme := schemes.get(module)) != contents.schemes.get(module):
            return f"makes {module} {scheme.name if scheme else '16-bit'}"
    return None if declared.kv_strategy == contents.kv_strategy else "has another KV cache"
