"""Reads hardening, exports, dependencies, version and size from the built files of both systems."""

import io
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.engines import built_file
from support.systems import Wine

elffile = pytest.importorskip("elftools.elf.elffile")
pefile = pytest.importorskip("pefile")

ROOT = Path(__file__).parents[2]
MOST_BYTES = 8_000_000
VERSION = re.search(r"project\(kiln VERSION ([\d.]+)", (ROOT / "CMakeLists.txt").read_text())[1]
FORTIFIED = r"__(mem|str|stp|v?sn?printf|v?f?printf|read|realpath)\w*_chk"


class Binary:
    """Each method whose name starts with `has_` is a property that all of Kiln's files must have."""

    def __init__(self, path):
        self.path, self.content = path, path.read_bytes()

    @classmethod
    def properties(cls):
        return [name for name in dir(cls) if name.startswith("has_")]

    def has_asserting_standard_library(self):
        return b"__n < this->size()" in self.content

    def has_at_most_8_mb_without_symbols(self):
        with tempfile.TemporaryDirectory() as folder:
            stripped = Path(folder, "stripped")
            subprocess.run([f"{self.tools}strip", "-o", stripped, self.path], check=True)
            print(f"{self.path.name} has {stripped.stat().st_size:,} bytes without symbols")
            return stripped.stat().st_size <= MOST_BYTES


class Elf(Binary):
    tools = ""
    weakening = [
        *["-fno-stack-protector", "-U_FORTIFY_SOURCE", "-fcf-protection=none", "-no-pie", "-static-libstdc++"],
        "-Wl,-z,norelro,-z,lazy,-z,execstack,-rpath,:/usr/lib,--no-warn-rwx-segments",
    ]

    def __init__(self, path):
        super().__init__(path)
        self.file = elffile.ELFFile(io.BytesIO(self.content))
        self.tags = list(self.file.get_section_by_name(".dynamic").iter_tags())
        symbols = [symbol for symbol in self.file.get_section_by_name(".dynsym").iter_symbols() if symbol.name]
        self.imports = {symbol.name for symbol in symbols if symbol["st_shndx"] == "SHN_UNDEF"}
        self.exported = [symbol for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"]
        self.exports = {symbol.name for symbol in self.exported}

    def tagged(self, name):
        return [tag for tag in self.tags if tag["d_tag"] == f"DT_{name}"]

    def segment_flags(self, name):
        return [segment["p_flags"] for segment in self.file.iter_segments(f"PT_{name}")]

    def has_stack_protector(self):
        """The C++ runtime has some canaries of its own, so one in each 8 KiB of code is asked for."""
        code = self.file.get_section_by_name(".text").data()
        canaries = len(re.findall(rb"\x64[\x48\x4c]\x8b.\x25\x28\0\0\0", code, re.DOTALL))  # mov %fs:0x28, REGISTER
        return "__stack_chk_fail" in self.imports and canaries > len(code) / 8192

    def has_fortified_calls(self):
        return any(re.fullmatch(FORTIFIED, name) for name in self.imports)

    def has_read_only_relocations(self):
        return bool(self.segment_flags("GNU_RELRO")) and not self.tagged("TEXTREL")

    def has_immediate_binding(self):
        return any(tag["d_val"] & 0x8 for tag in self.tagged("FLAGS"))  # DF_BIND_NOW

    def has_no_executable_stack(self):
        return self.segment_flags("GNU_STACK") == [6]

    def has_no_writable_code(self):
        return all(flags & 3 != 3 for flags in self.segment_flags("LOAD"))

    def has_random_address(self):
        return self.file["e_type"] == "ET_DYN"

    def has_marked_branch_targets(self):
        functions = [symbol for symbol in self.exported if symbol["st_info"]["type"] == "STT_FUNC"]
        functions = functions or self.file.get_section_by_name(".symtab").get_symbol_by_name("main")
        starts = [next(self.file.address_offsets(function["st_value"])) for function in functions]
        return all(self.content.startswith(b"\xf3\x0f\x1e\xfa", start) for start in starts)  # endbr64

    def has_no_search_in_working_directory(self):
        lists = [tag.runpath for tag in self.tagged("RUNPATH")] + [tag.rpath for tag in self.tagged("RPATH")]
        return all(folder.startswith("$ORIGIN") for folders in lists for folder in folders.split(":"))

    def has_only_system_dependencies(self):
        allowed = r"(libc|libm|libdl|libpthread|librt|libonnxruntime_providers_kiln)\.so|ld-linux"
        return all(re.match(allowed, tag.needed) for tag in self.tagged("NEEDED"))


class Pe(Binary):
    tools = "x86_64-w64-mingw32-"
    weakening = ["-Wl,--disable-dynamicbase,--disable-high-entropy-va,--disable-nxcompat"]

    def __init__(self, path):
        super().__init__(path)
        self.file = pefile.PE(data=self.content, fast_load=True)
        parts = ("IMPORT", "EXPORT", "RESOURCE")
        self.file.parse_data_directories([pefile.DIRECTORY_ENTRY[f"IMAGE_DIRECTORY_ENTRY_{part}"] for part in parts])
        self.header = self.file.OPTIONAL_HEADER
        table = getattr(self.file, "DIRECTORY_ENTRY_EXPORT", None)
        self.exports = {symbol.name.decode() for symbol in table.symbols} if table else set()
        # The runtime is linked in, so its functions show only among the names that follow the symbol table.
        start = self.file.FILE_HEADER.PointerToSymbolTable + 18 * self.file.FILE_HEADER.NumberOfSymbols
        self.symbols = set(self.content[start:].decode("latin-1").split("\0"))

    def has_stack_protector(self):
        return ".refptr.__stack_chk_guard" in self.symbols

    def has_fortified_calls(self):
        return any(re.fullmatch(FORTIFIED, name) for name in self.symbols)

    def has_random_address(self):
        relocations = self.header.DATA_DIRECTORY[pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_BASERELOC"]]
        return self.header.IMAGE_DLLCHARACTERISTICS_DYNAMIC_BASE and relocations.Size > 0

    def has_high_entropy(self):
        large = self.file.FILE_HEADER.IMAGE_FILE_LARGE_ADDRESS_AWARE
        return self.header.IMAGE_DLLCHARACTERISTICS_HIGH_ENTROPY_VA and large

    def has_data_execution_prevention(self):
        return self.header.IMAGE_DLLCHARACTERISTICS_NX_COMPAT

    def has_no_writable_code(self):
        return not any(section.IMAGE_SCN_MEM_WRITE and section.IMAGE_SCN_MEM_EXECUTE for section in self.file.sections)

    def has_only_system_dependencies(self):
        """Windows takes these three from System32 whatever the search path."""
        needed = {entry.dll.decode().lower() for entry in self.file.DIRECTORY_ENTRY_IMPORT}
        return needed <= {"kernel32.dll", "advapi32.dll", "msvcrt.dll", Wine.plugin.name}

    def has_version_resource(self):
        if not hasattr(self.file, "VS_FIXEDFILEINFO"):
            return False
        fixed, texts = self.file.VS_FIXEDFILEINFO[0], self.file.FileInfo[0][0].StringTable[0].entries
        numbers = f"{fixed.FileVersionMS >> 16}.{fixed.FileVersionMS & 0xFFFF}.{fixed.FileVersionLS >> 16}"
        found = numbers, texts[b"ProductVersion"].decode(), texts[b"OriginalFilename"].decode()
        return found == (VERSION, VERSION, self.path.name)


def built(kind, part):
    if kind is Elf:
        names = {"plugin": "libonnxruntime_providers_kiln.so", "simulator": "libkiln_sim.so", "command": "kiln"}
        return Elf(built_file(names[part]))
    if not Wine.plugin.exists():
        pytest.skip("needs the Windows build")
    return Pe({"plugin": Wine.plugin, "simulator": Wine.simulator, "command": Wine.folder / "kiln.exe"}[part])


def lacking(binary):
    return [name for name in binary.properties() if not getattr(binary, name)()]


@pytest.mark.parametrize("part", ["plugin", "simulator", "command"])
@pytest.mark.parametrize("kind", [Elf, Pe])
def test_it_has_every_property(kind, part):
    assert lacking(built(kind, part)) == []


@pytest.mark.parametrize("kind", [Elf, Pe])
def test_a_careless_build_has_none(kind, tmp_path):
    built(kind, "plugin")
    source = f"""
        #include <cstring>
        #include <stdexcept>
        #include <vector>
        extern const char ballast[{MOST_BYTES}] = {{1}};
        asm(".section .patch, \\"{"awx" if kind is Elf else "wx"}\\"; ret; .text");
        int main(int count, char** words) {{
          char copy[16];
          std::memcpy(copy, words[0], count);
          if (std::vector<char>(copy, copy + count)[count / 2]) throw std::runtime_error(copy);
        }}"""
    compiler = "g++" if kind is Elf else f"{kind.tools}g++-posix"
    command = [compiler, "-O2", "-xc++", "-", "-o", tmp_path / "careless.exe", *kind.weakening]
    subprocess.run(command, input=source, text=True, check=True)
    assert lacking(kind(tmp_path / "careless.exe")) == kind.properties()


@pytest.mark.parametrize("kind", [Elf, Pe])
def test_the_plugin_exports_the_entry_points_and_the_c_api_alone(kind):
    headers = "".join(path.read_text() for path in (ROOT / "include/kiln").glob("*.h"))
    declared = set(re.findall(r"KILN_API .*\b(kiln_\w+)\(", headers))
    assert built(kind, "plugin").exports == declared | {"CreateEpFactories", "ReleaseEpFactory"}


def test_the_simulated_driver_exports_the_drivers_functions_and_its_hooks_alone():
    exports = built(Elf, "simulator").exports
    hooks = set(re.findall(r"\b(kiln_sim_\w+)\(", (ROOT / "sim/kiln_sim.h").read_text()))
    assert {name for name in exports if not re.match("cu[A-Z]", name)} == hooks and "cuInit" in exports
    assert built(Pe, "simulator").exports == exports
