"""Runs the tests of the kernels and of replay for aarch64, on an x86 Debian 12 that has the package qemu-user.

python -m tests.arm FOLDER [ARGUMENTS OF PYTEST]

FOLDER gets an Arm Python with all libraries, about 5 GB, and serves later runs too. Nothing else is installed.
"""

import os
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[1]
TESTS = ["tests/graphs/native", "tests/kernels", "tests/attention/test_causal_cpu.py", "-m", "not slow"]
# qemu shows a program the host's /proc/cpuinfo, unless its folder has one. LLVM and torch read their features there.
CPUINFO = """processor\t: {}
Features\t: fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x3
CPU part\t: 0xd0c
CPU revision\t: 1

"""


def install_python(folder):
    for name in ("apt/lists/partial", "apt/archives/partial", "system/proc"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / "apt/status").touch()
    settings = {"APT::Architecture": "arm64", "APT::Architectures": "arm64", "APT::Install-Recommends": "no"}
    settings |= {
        "Dir::State": folder / "apt",
        "Dir::State::status": folder / "apt/status",
        "Dir::Cache": folder / "apt",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "install", "--download-only", "python3.11", "libstdc++6"], check=True)
    for package in folder.glob("apt/archives/*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, folder / "system"], check=True)
    (folder / "system/proc/cpuinfo").write_text("".join(map(CPUINFO.format, range(os.cpu_count()))))


def install_libraries(folder):
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    needs += [f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "transformers", "llvmlite")]
    platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 37)]
    pip = [sys.executable, "-m", "pip", "install", "-q", "--only-binary=:all:", "--python-version=3.11", *platforms]
    pip += ["--platform=manylinux2014_aarch64", "--no-compile", "--upgrade", f"--target={folder / 'libraries'}"]
    subprocess.run([*pip, *needs, "hypothesis", "peft", "pytest", "pytest-xdist"], check=True)


def main(name, *arguments):
    if not (done := (folder := Path(name).absolute()) / "installed").exists():
        install_python(folder)
        install_libraries(folder)
        done.touch()
    environment = os.environ | {"PYTHONPATH": str(folder / "libraries"), "CACHEKIT_CACHE": str(folder / "cache")}
    environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    python = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", folder / "system", folder / "system/usr/bin/python3.11"]
    return subprocess.call([*python, "-m", "pytest", "-q", *(arguments or TESTS)], cwd=ROOT, env=environment)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
