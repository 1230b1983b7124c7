"""Downloads, kept in the user's cache folder so that every checkout and test process shares them."""

import contextlib
import fcntl
import os
import shutil
import unittest
from pathlib import Path

from tests.support.processes import run

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fleetmeter-tests"
DOWNLOAD_TIMEOUT_S = 900

# The versions that the tests are known to pass with.
_CONDA_VERSIONS = {"llama.cpp": "9222", "ollama": "0.24.0", "seaweedfs": "4.18", "python": "3.13"}
_HOW_TO_GET = {
    "java": "Java 17 or newer: `apt install default-jre-headless` or `brew install openjdk`",
    "mvn": "Maven: `apt install maven` or `brew install maven`",
    "micromamba": "micromamba: `brew install micromamba`, or see mamba.readthedocs.io",
}


class MissingTool(unittest.SkipTest):
    """A program that the machine lacks. pytest skips the test that needed it."""


def tool(name):
    path = shutil.which(name)
    if path is None:
        raise MissingTool(f"needs {_HOW_TO_GET[name]}")
    return path


def cached(name, fill):
    """The cache's folder `name`, which `fill(folder)` fills once, however many processes ask."""
    folder, complete = CACHE / name, CACHE / f"{name}.complete"
    with _locked(name):
        if not (complete.exists() and folder.exists()):
            complete.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            complete.touch()
    return folder


def conda_program(package, program=None):
    """The path of a program from conda-forge. Each package gets its own prefix: Ollama crashes beside llama.cpp."""
    spec = f"{package}={_CONDA_VERSIONS[package]}" if package in _CONDA_VERSIONS else package

    def install(folder):
        options = ("--yes", "--quiet", "--override-channels", "--channel", "conda-forge")
        where = ("--root-prefix", CACHE / "mamba", "--prefix", folder / "env")
        # Two installs that share a package cache can trip over each other.
        with _locked("mamba"):
            run(tool("micromamba"), "create", *options, *where, spec, timeout_s=DOWNLOAD_TIMEOUT_S)

    return cached(spec.replace("=", "-"), install) / "env" / "bin" / (program or package)


@contextlib.contextmanager
def _locked(name):
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
