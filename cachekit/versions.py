"""Which releases are installed, and those of transformers that cachekit has been checked with."""

import warnings
from functools import cache
from importlib import metadata

import transformers
from packaging.specifiers import SpecifierSet

SUPPORTED = ">=5.25.1,<5.28"


@cache  # it searches the disk
def installed_versions(package: str) -> list[str]:
    return [own.version for own in metadata.distributions(name=package)]


def check_transformers() -> None:
    _warn_once(transformers.__version__)


@cache
def _warn_once(version: str) -> None:
    if not SpecifierSet(SUPPORTED).contains(version.partition(".dev")[0], prereleases=True):
        warnings.warn(
            f"cachekit has not been checked with transformers {version}, and may be wrong with it. "
            f"Install 'transformers{SUPPORTED}', or upgrade cachekit.",
            stacklevel=1,
        )
