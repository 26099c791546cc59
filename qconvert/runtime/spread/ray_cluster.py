"""Joins a Ray cluster, or starts one on this machine. No torch."""

import logging
import os
import secrets
import site
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch
from urllib.parse import urlsplit

from qconvert.errors import QconvertError, failing_as, first_line

LOCAL = "local"

_CONNECT_SECONDS = 10
# Recent releases of Ray ask a local cluster's processes for one, and keep the first that they see.
_TOKEN = secrets.token_hex()


def require_ray(why: str) -> None:
    if not find_spec("ray"):
        raise QconvertError(f"{why} needs Ray", "install qconvert with its `ray` extra")


@contextmanager
def joined(address: str, cpus: int | None = None, gpus: int | None = None) -> Iterator[None]:
    """`cpus` and `gpus` are those of a local cluster. A process that is in one stays in it."""
    import ray

    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))  # Ray prints its workers' output
        if not ray.is_initialized():
            if address.strip().lower() == LOCAL:
                _start(Path(stack.enter_context(TemporaryDirectory())), cpus, gpus)
            else:
                _connect(address)
            stack.callback(ray.shutdown)
        yield


def _start(home: Path, cpus: int | None, gpus: int | None) -> None:
    """Whoever reaches Ray's ports can run code, so they are opened on the loopback address alone.

    Its head process asks the clouds' metadata services where it runs, even with usage reports off,
    unless it finds this file in its home folder.
    """
    import ray

    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    of_workers = {"HOME": str(Path.home())}
    variables = {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _TOKEN),
        "RAY_worker_niceness": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    hint = "see that the temporary folder and /dev/shm have room, or drop the option"
    with (
        failing_as("Ray does not start", hint, Exception),
        patch.dict(os.environ, variables),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # it was read on import
    ):
        ray.init(
            LOCAL,
            num_cpus=cpus,
            num_gpus=gpus,
            include_dashboard=False,
            logging_level=logging.ERROR,
            runtime_env={"env_vars": of_workers},
        )


def _connect(address: str) -> None:
    import ray

    try:
        if address != "auto":  # Ray itself would try for many minutes
            parts = urlsplit(address if "://" in address else f"//{address}")
            if not parts.hostname or not parts.port:
                raise ValueError("it names no host and port")
            socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
        ray.init(address=address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError) as error:
        raise QconvertError(
            f"--ray: cannot join a cluster at {address}: {first_line(error)}",
            "give local, a running cluster's HOST:PORT or ray://HOST:PORT, or auto on one of its "
            "nodes",
        ) from error
