"""`--tasks`: lm-evaluation-harness sets the questions and marks the answers. It is optional."""

from importlib.metadata import PackageNotFoundError, version

from packaging.specifiers import SpecifierSet

from qconvert.checks.accuracy.requests import Exam
from qconvert.errors import QconvertError, first_line
from qconvert.options import VerifyOptions

RELEASES = SpecifierSet(">=0.4.13,<0.5")  # as in pyproject.toml
_INSTALL = "install it with `pip install 'qconvert[tasks]'`"


def require_harness() -> None:
    try:
        found = version("lm_eval")
    except PackageNotFoundError as error:
        raise QconvertError("--tasks needs lm-evaluation-harness", _INSTALL) from error
    if not RELEASES.contains(found, prereleases=True):
        message = f"--tasks needs lm-evaluation-harness {RELEASES}, and {found} is installed"
        raise QconvertError(message, _INSTALL)


def harness_tasks(options: VerifyOptions) -> Exam:
    require_harness()
    try:
        from qconvert.checks.accuracy.harness.exam import load_tasks
    except ImportError as error:
        message = f"--tasks needs lm-evaluation-harness, which does not load: {first_line(error)}"
        raise QconvertError(message, _INSTALL) from error
    return load_tasks(options)
