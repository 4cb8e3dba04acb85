"""Finds the project's C++ files and what they include."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_FOLDERS = ("bench", "cli", "include", "samples", "sim", "src", "tests")
_SEARCH_PATH = ("src", "include", "sim", "tests/unit", ".")
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"]+)[>"]', re.MULTILINE)


def cpp_files(root: Path) -> list[Path]:
    paths = (path for folder in _FOLDERS for path in (root / folder).rglob("*"))
    return sorted(path for path in paths if path.suffix in (".cpp", ".hpp", ".h"))


def includes(file: Path, root: Path) -> dict[str, Path | None]:
    """Each name that a file includes, with the project's file of that name, or None for an outside header."""
    folders = [file.parent, *(root / folder for folder in _SEARCH_PATH)]
    return {
        name: next(((folder / name).resolve() for folder in folders if (folder / name).is_file()), None)
        for name in _INCLUDE.findall(file.read_text(encoding="utf-8"))
    }


if __name__ == "__main__":
    print(*cpp_files(ROOT), sep="\n")
