"""Packages that cannot share the tests' own environment."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .engines import run_program

RELEASES = ["onnxruntime==1.24.1", "onnxruntime"]


def pip_install(folder, *arguments):
    """Returns a PYTHONPATH on which they come first."""
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--target", folder, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr
    return os.pathsep.join([str(folder), *filter(None, sys.path)])


def check_installed_package(folder):
    """Runs a model and the command from outside the checkout, with nothing of it on the path."""
    script = shutil.copy(Path(__file__).parents[1] / "hosts/use_installed.py", folder)
    outside = {"cwd": folder, "PYTHONPATH": folder}
    assert str(folder) in run_program(sys.executable, script, **outside).stdout
    assert str(folder) in run_program(folder / "bin/kiln", "doctor", **outside).stdout


class Release:
    def __init__(self, requirement):
        self._temporary = tempfile.TemporaryDirectory()
        self.folder = Path(self._temporary.name)
        self.python_path = pip_install(self.folder, "--no-deps", requirement)
        capi = self.folder / "onnxruntime/capi"
        (self.library,) = [*capi.glob("libonnxruntime.so.*.*"), *capi.glob("onnxruntime.dll")]


onnxruntime_release = functools.cache(Release)
