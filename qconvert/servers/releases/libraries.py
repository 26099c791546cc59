"""The libraries that a release is installed with."""

from qconvert.servers.base import Release
from qconvert.servers.generated import part

MAJORS = "major versions"  # a key of the part model_types, beside those of the types


def pin(release: Release, library: str) -> str:
    """As a requirement, such as `compressed-tensors==0.13.0`."""
    return library + str(part(release.name, "pins").get(release, library, ""))


def has_transformers_4(release: Release) -> bool:
    return bool(part(release.name, "model_types").get(release, MAJORS) == [4])


def may_have_transformers_4(release: Release) -> bool:
    return 4 in part(release.name, "model_types").get(release, MAJORS)
