"""The Linux build, and the Windows build under Wine, behind one interface. See the fixtures `system` and `wine`."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from . import device
from .engines import built_file, run_program

WINDOWS_BUILD = Path(__file__).parents[2] / "build" / "windows"


class System:
    """A subclass gives the names of files, and the way to start a program."""

    def run(self, program, *arguments, **settings):
        """As `run_program`. A name without a folder is that of a built program. Paths are converted."""
        program = self.program(program) if isinstance(program, str) else program
        settings = {key: value if key == "cwd" else self.spell(value) for key, value in settings.items()}
        return run_program(*self.launcher, program, *map(self.spell, arguments), **{**self.environment, **settings})

    def spell(self, value):
        """A path as this system writes it. A tuple is joined to one word: ("--onnx=", path)."""
        if isinstance(value, tuple):
            return "".join(str(self.spell(part)) for part in value)
        return self.path(value) if isinstance(value, Path) else value

    def program(self, name):
        return self.folder / f"{name}{self.program_suffix}"

    def custom_op(self, name):
        return self.folder / f"{name}_op{self.library_suffix}"

    def host(self, *steps, plugin=None, **settings):
        """Takes steps of tests/programs/ort_host.cpp, once ONNX Runtime is started and Kiln is registered."""
        start = [("load=", self.onnxruntime), "start", ("register=", plugin or self.plugin)]
        return self.run("ort_host", *start, *steps, **settings)

    def compile_library(self, path, source, *flags):
        """From a few lines of C."""
        path.parent.mkdir(parents=True, exist_ok=True)
        command = [self.compiler, "-shared", "-fPIC", "-o", path, "-xc", "-", "-xnone", *flags]
        subprocess.run(command, input=source, text=True, check=True)
        return path


class Linux(System):
    name, program_suffix, library_suffix, compiler = "linux", "", ".so", "gcc"
    launcher, environment, path = (), {}, str
    driver_name = "libcuda.so.1"

    def __init__(self):
        self.plugin = built_file("libonnxruntime_providers_kiln.so")
        self.simulator = built_file("libkiln_sim.so")
        self.folder = self.plugin.parent
        self.onnxruntime = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so*"))


class Wine(System):
    name, program_suffix, library_suffix, compiler = "windows", ".exe", ".dll", "x86_64-w64-mingw32-gcc-posix"
    launcher = ("wine",)
    driver_name = "nvcuda.dll"
    folder = WINDOWS_BUILD / "lib"
    plugin = folder / "onnxruntime_providers_kiln.dll"
    simulator = folder / "kiln_sim.dll"
    onnxruntime = WINDOWS_BUILD / "hosts" / "onnxruntime" / "capi" / "onnxruntime.dll"

    def __init__(self, prefix):
        self.system32 = prefix / "drive_c" / "windows" / "system32"
        self.environment = {
            "WINEPREFIX": prefix,
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=",  # Neither downloads nor menu entries.
            "DISPLAY": "",
            "LC_ALL": "C.UTF-8",
            "KILN_SIMULATE": device.DEFAULT_SIMULATION,
            "KILN_CACHE_DIR": None,
        }

    @staticmethod
    def path(path):
        return ("Z:" if path.is_absolute() else "") + str(path).replace("/", "\\")

    @contextlib.contextmanager
    def installed_driver(self, library):
        """Puts a library in the driver's place in this prefix."""
        path = shutil.copy(library, self.system32 / self.driver_name)
        try:
            yield
        finally:
            path.unlink()

    @classmethod
    def why_unavailable(cls):
        missing = [path for path in (cls.plugin, cls.onnxruntime) if not path.exists()]
        missing += [] if shutil.which("wine") else ["wine"]
        return f"{missing[0]} is missing; ./dev test sets it up" if missing else None

    @classmethod
    @contextlib.contextmanager
    def started(cls):
        """In a fresh prefix, unless KILN_TEST_WINEPREFIX names one to keep, which saves ten seconds."""
        with tempfile.TemporaryDirectory(prefix="kiln-wine-") as fresh:
            wine = cls(Path(os.environ.get("KILN_TEST_WINEPREFIX", fresh)))
            wine.environment["WINEPREFIX"].mkdir(exist_ok=True)
            environment = {**os.environ, **{key: str(value) for key, value in wine.environment.items() if value}}
            # With no pipes, which Wine's own services would hold open.
            quietly = {"env": environment, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "timeout": 300}
            subprocess.run(["wineserver", "-p600"], check=False, **quietly)
            try:
                subprocess.run(["wine", "wineboot"], check=True, **quietly)
                yield wine
            finally:
                subprocess.run(["wineserver", "-k"], check=False, **quietly)
                subprocess.run(["wineserver", "-w"], check=False, **quietly)


def feeding(folder, feeds):
    """The host's steps that give these inputs."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, x in feeds.items():
        x.tofile(folder / f"{name}.input")
        element_type = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        yield (f"input={name}:{element_type}:{'x'.join(map(str, x.shape))}:", folder / f"{name}.input")


def written(path, like):
    """An output that the host wrote."""
    return np.fromfile(path, like.dtype).reshape(like.shape)
