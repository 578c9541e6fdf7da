"""Checks cachekit against one release of transformers, which it installs in a temporary folder."""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

OPTIONS = """
import sys, transformers
from cachekit.plan.table import new_options
from cachekit.versions import SUPPORTED
print(f"transformers {transformers.__version__}, and cachekit allows {SUPPORTED}")
sys.exit(f"Generation options that cachekit does not know: {', '.join(new_options())}" if new_options() else 0)
"""


def requirement(release):
    if release == "newest":
        return "transformers"
    return f"transformers=={release}" if release[0].isdigit() and not Path(release).exists() else release


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.release", description=__doc__)
    parser.add_argument("release", help='a version such as 5.26.0, "newest", or a folder or URL that pip can install')
    parser.add_argument("names", nargs="*", metavar="architecture", help="sweep only these")
    parser.add_argument("--examples", default="20", help="scales the differential test")
    given = parser.parse_args(arguments)
    checks = {
        "generation options": ["-c", OPTIONS],
        "differential test": [
            "-m",
            "pytest",
            "-q",
            "tests/patching/test_differential.py",
            f"--examples={given.examples}",
        ],
        "sweep": ["-m", "tests.sweep", *given.names],
    }
    with TemporaryDirectory() as folder:
        if subprocess.call(
            [sys.executable, "-m", "pip", "install", "-q", "--target", folder, requirement(given.release)]
        ):
            return f"pip could not install {requirement(given.release)}."
        place = {"cwd": Path(__file__).parents[1], "env": os.environ | {"PYTHONPATH": folder}}
        failed = [name for name, command in checks.items() if subprocess.call([sys.executable, *command], **place)]
    print(*(f"{name}: {'FAILED' if name in failed else 'passed'}" for name in checks), sep="\n")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
