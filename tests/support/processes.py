"""Runs code in a fresh process, for whatever Kiln decides once in a process."""

import os
import subprocess
import sys
import textwrap

# A sanitizer multiplies the time, the memory and the stack that code takes.
IS_SANITIZED = any(name in os.environ.get("LD_PRELOAD", "") for name in ("libasan", "libtsan"))


def run_python(code, timeout=300, **environment):
    """Asserts a clean exit and returns the finished process. A variable set to None is removed."""
    merged = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), **environment}
    process = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={key: str(value) for key, value in merged.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert process.returncode == 0, f"exit code {process.returncode}\n{process.stdout}\n{process.stderr}"
    return process
