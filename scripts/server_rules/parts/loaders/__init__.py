"""Which tensors each architecture's loader takes, drops or dies on.

The release's own constructors and loaders are run, on stand-ins for torch and for the machine.
docs/extending.md describes the keys.
"""

import gc
from typing import Any

from qconvert.servers.loaders.names import SPELLINGS

from ...source import Source, Unreadable
from .probes import observe
from .servers import PLAINEST, Server, Sglang, Vllm
from .tiny import Tiny, folded, read_models

SERVERS = ("vllm", "sglang")
_BACKEND = "TransformersForCausalLM"  # serves the architectures that are not listed


def read(source: Source) -> dict[str, Any]:
    if not source.settings.models:
        raise Unreadable("it needs --models")
    gc.disable()  # its process is short, and collecting would take half of the time
    models = read_models(source.settings.models)
    server = {"vllm": Vllm, "sglang": Sglang}[source.name](source, models)
    return {"types": server.by_type, "spellings": SPELLINGS, **rows(server)}


def rows(server: Server) -> dict[str, Any]:
    classes = dict(sorted(server.classes().items()))
    alike = {folded(name): x for name, x in server.models.items()}
    tinies = {x: server.models.get(x) or alike.get(folded(x)) for x in classes}
    tinies[_BACKEND] = server.models.get(PLAINEST)
    found: dict[str, Any] = {}
    firsts: dict[object, str] = {}
    for name in sorted(classes, key=lambda x: not tinies[x]):
        cls: Any = classes[name]
        tiny: Tiny | None = tinies[name]
        if not isinstance(cls, type):
            found[name] = {"unknown": "its class was not found"}
        elif not tiny and cls in firsts:
            found[name] = found[firsts[cls]]
        else:
            found[name] = observe(server, cls, name, tiny)
            firsts.setdefault(cls, name)
    return found
