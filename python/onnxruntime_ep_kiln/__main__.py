"""Starts the `kiln` command, which lies beside the library, and tells it where Python's ONNX Runtime is."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from onnxruntime_ep_kiln import get_library_path


def main() -> None:
    program = Path(get_library_path()).resolve().with_name("kiln.exe" if sys.platform == "win32" else "kiln")
    package = importlib.util.find_spec("onnxruntime")
    for folder in (package and package.submodule_search_locations) or []:
        for library in [*Path(folder).glob("capi/libonnxruntime.so*"), *Path(folder).glob("capi/onnxruntime.dll")]:
            os.environ.setdefault("KILN_ONNXRUNTIME", str(library))
    if sys.platform == "win32":
        sys.exit(subprocess.call([program, *sys.argv[1:]]))
    os.execv(program, ["kiln", *sys.argv[1:]])


if __name__ == "__main__":
    main()
