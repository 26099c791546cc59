import sys
from dataclasses import dataclass
from functools import cache

import pytest

import qconvert


def pytest_addoption(parser):
    parser.addoption("--sweep", action="store_true", help="also run the cases marked `sweep`")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("sweep") and not config.getoption("--sweep"):
            item.add_marker(pytest.mark.skip(reason="needs --sweep"))
    # The long tests go first, or one worker would be left alone with them at the end.
    items.sort(key=lambda item: item.get_closest_marker("real_model") is None)


@pytest.fixture(scope="session", autouse=True)
def _no_cache_of_the_users(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QCONVERT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        for name in ("QCONVERT_CACHE_GB", "GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """A tiny model by family and config changes. Tests must not alter it."""
    import tiny

    @cache
    def make(family="llama", **changes):
        return tiny.make_model(tmp_path_factory.mktemp(family) / "model", family, **changes)

    return make


@pytest.fixture(scope="session")
def family_of(tmp_path_factory):
    """A tiny vision, expert or hybrid model. Tests must not alter it."""
    import families

    made = {}

    def make(family, **changes):
        key = family, repr(changes)
        if key not in made:
            folder = tmp_path_factory.mktemp(family) / "model"
            made[key] = families.make_family(folder, family, **changes)
        return made[key]

    return make


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """The sweep's tiny model of any type. Tests must not alter it."""
    from scripts.sweep.build import cached

    models = tmp_path_factory.mktemp("types")

    @cache
    def make(name):
        try:
            return cached(name, models).folder
        except ImportError as error:
            pytest.skip(str(error))

    return make


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory, model_of):
    """The tiny Llama, quantized but not run. Tests must not alter it."""
    import tiny

    @cache
    def make(scheme="fp8-dynamic", target="sm120", **options):
        output = tmp_path_factory.mktemp(scheme) / "checkpoint"
        settings = {"scheme": scheme, "target": target, **tiny.QUICK, **options}
        with pytest.MonkeyPatch.context() as patch:  # the test that asks first may have small ones
            patch.setattr("qconvert.checkpoint.output.write.SHARD_BYTES", 10**9)
            report = qconvert.quantize(model_of(), output=output, no_verify=True, **settings)
        assert report.verdict == "pass"
        return output

    return make


@pytest.fixture
def spill_folder(tmp_path, monkeypatch):
    """Where a shared run of the reference keeps its results, with no cache and short replies."""
    monkeypatch.setenv("QCONVERT_CACHE_GB", "0")
    monkeypatch.setattr("qconvert.checks.forward.generation.REPLY_TOKENS", 3)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    return tmp_path / "temporary"


@pytest.fixture
def local_data_sets(tmp_path, monkeypatch):
    """For the harness's tasks: `datasets` neither asks the Hub nor fills the user's cache."""
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")


@pytest.fixture
def fresh_kernels():
    """For a test that changes vLLM's tables of kernels, whose answers are cached."""
    from qconvert.servers.lookup import serving_kernel
    from qconvert.servers.vllm.kernels import kernel_rows

    def clear():
        serving_kernel.cache_clear()
        kernel_rows.cache_clear()

    clear()
    yield
    clear()


@dataclass
class Result:
    status: int
    out: str
    err: str


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs the command line in this process, from an empty folder."""
    from qconvert.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("QCONVERT_DEBUG", raising=False)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["qconvert", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return Result(stop.value.code, *capsys.readouterr())

    return run
