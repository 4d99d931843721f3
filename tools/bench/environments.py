"""Virtual environments for the peers, under .bench/envs.

    subprocess.run([get_interpreter("litdata"), "-m", "tools.bench.x"], cwd=ROOT, env=get_child_environment())

A peer's environment contains its requirements, and falls back to the project's packages. torch is therefore installed
again only for a peer that needs another build of it.
"""

import fcntl
import os
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BENCH_DIRECTORY = ROOT / ".bench"

REQUIREMENTS = {
    "webdataset": ["webdataset==1.0.2"],
    "spdl": ["spdl==0.8.0"],
    "dali": ["nvidia-dali-cuda120==2.4.0"],
    # torchvision needs a later torch than the project pins.
    "litdata": ["litdata==0.2.78", "torch==2.16.0", "torchvision==0.29.2"],
}


class UnavailableError(RuntimeError):
    """A contender cannot be installed or run here. The message says why."""


def get_child_environment() -> dict[str, str]:
    """Return the environment of a measured process: `tools` is importable, and telemetry and lookups are off."""
    return os.environ | {
        "PYTHONPATH": str(ROOT),
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "1",
        "LITDATA_DISABLE_VERSION_CHECK": "1",
        "no_proxy": "127.0.0.1",
        "NO_PROXY": "127.0.0.1",
    }


def get_interpreter(name: str, requirements: Sequence[str] | None = None) -> str:
    """Return the interpreter of the environment `name`. It is installed on first use, and when its requirements change.

    `requirements` are pip's arguments, by default those in REQUIREMENTS. Raises `UnavailableError` if pip fails.
    """
    pip_arguments = REQUIREMENTS[name] if requirements is None else requirements
    directory = BENCH_DIRECTORY / "envs" / name
    directory.parent.mkdir(parents=True, exist_ok=True)
    interpreter, requirements_file = str(directory / "bin" / "python"), directory / "installed.txt"
    with open(directory.parent / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if requirements_file.exists() and requirements_file.read_text() == "\n".join(pip_arguments):
            return interpreter
        print(f"Installing {' '.join(pip_arguments)} in {directory}", file=sys.stderr, flush=True)
        venv.create(directory, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", vars={"base": str(directory)}))
        (packages / "project.pth").write_text(sysconfig.get_path("purelib") + "\n")
        pip = [interpreter, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-warn-conflicts"]
        process = subprocess.run([*pip, *pip_arguments], capture_output=True, text=True)
        if process.returncode:
            raise UnavailableError(f"pip could not install {name}: {process.stderr.strip()[-300:]}")
        requirements_file.write_text("\n".join(pip_arguments))
    return interpreter
