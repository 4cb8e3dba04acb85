"""Which libraries Kiln loads, on both systems. A decoy is a library that only says that it was loaded."""

import os
import shutil

import onnx
import pytest

from support import run_python
from support.engines import NO_GPU
from support.examples import affine_model


def announcing(words):
    return f"""
        #include <stdio.h>
        __attribute__((constructor)) static void announce(void) {{ puts("{words}"); fflush(stdout); }}
        int help(void) {{ return 0; }}"""


def plant_decoy(system, path):
    return system.compile_library(path, announcing("DECOY"))


def operators_with_helper(system, folder, *flags):
    """A library of custom operators that needs another, which lies beside it."""
    helper = system.compile_library(folder / f"libhelper{system.library_suffix}", announcing("HELPER"))
    source = "int help(void); int kiln_register_custom_ops(const void* api) { return help(); }"
    path = folder / f"operators{system.library_suffix}"
    return system.compile_library(path, source, f"-L{folder}", "-lhelper", *flags), helper


def doctor(system, *flags, **settings):
    process = system.run("kiln", "doctor", *flags, **settings)
    return process.stdout + process.stderr


@pytest.fixture
def careless(system, tmp_path):
    """Settings under which the system's own search would find a decoy in `cwd`."""
    (folder := tmp_path / "downloads").mkdir()
    if system.name == "windows":
        return {"cwd": folder, "WINEPATH": folder}
    return {"cwd": folder, "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "/nonexistent") + ":"}


def test_the_systems_own_search_finds_a_decoy(system, careless, tmp_path):
    plant_decoy(system, careless["cwd"] / system.driver_name)
    source = {
        "linux": "#include <dlfcn.h>\nvoid search(void) { dlopen(NAME, RTLD_NOW); }",
        "windows": "void* LoadLibraryA(const char*); void search(void) { LoadLibraryA(NAME); }",
    }[system.name]
    path = system.compile_library(tmp_path / f"s{system.library_suffix}", source, f'-DNAME="{system.driver_name}"')
    if system.name == "linux":
        careless["LD_LIBRARY_PATH"] = ":"
    assert "DECOY" in system.run("ort_host", ("load=", path), "call=search", **careless).stdout


def test_the_driver_and_onnx_runtime_never_come_from_the_working_directory(system, careless):
    for name in (system.driver_name, "onnxruntime.dll", "libonnxruntime.so.1", "libonnxruntime.so", "dxgi.dll"):
        plant_decoy(system, careless["cwd"] / name)
    text = doctor(system, expect=1, KILN_ONNXRUNTIME=None, **careless, **NO_GPU)
    reason = {"linux": "libcuda.so.1 might be taken from the working directory", "windows": r"system32\nvcuda.dll: "}
    assert "DECOY" not in text and reason[system.name] in text, text


def test_the_simulated_driver_comes_only_from_beside_the_library(system, careless, tmp_path):
    plant_decoy(system, careless["cwd"] / system.simulator.name)
    assert "DECOY" not in doctor(system, KILN_SIMULATE="sm_86", **careless)
    alone = tmp_path / system.plugin.name
    shutil.copy(system.plugin, alone)
    process = system.host("devices", plugin=alone, KILN_SIMULATE="sm_86", **careless)
    assert process.stdout == "devices: 0\n"


def test_custom_operators_get_what_they_need_from_beside_them_and_not_from_the_working_directory(
    system, careless, tmp_path
):
    flags = ["-Wl,-rpath,$ORIGIN"] if system.name == "linux" else []
    operators, helper = operators_with_helper(system, tmp_path / "app", *flags)
    flag = ("--customOpLibrary=", operators)
    assert "HELPER" in doctor(system, flag, **careless)
    plant_decoy(system, careless["cwd"] / helper.name)
    # On Linux the decoy would come first, so Kiln can only refuse.
    assert "DECOY" not in doctor(system, flag, expect=int(system.name == "linux"), **careless)
    helper.unlink()
    text = doctor(system, flag, expect=1, **careless)
    reason = {"linux": "libhelper.so might be taken from the working directory", "windows": "a DLL that it needs"}
    assert "DECOY" not in text and reason[system.name] in text, text


def test_an_app_must_name_custom_operators_by_absolute_path(system, tmp_path):
    name = plant_decoy(system, tmp_path / f"operators{system.library_suffix}").name
    onnx.save(affine_model(), tmp_path / "m.onnx")
    for path in (name, f"./{name}"):
        process = system.host(f"option=kiln_custom_op_library={path}", "open=m.onnx", cwd=tmp_path, expect=1)
        assert "DECOY" not in process.stdout and "needs an absolute path" in process.stderr


def test_a_person_may_type_a_relative_path(system):
    name = system.custom_op("smoothstep").name
    for flag in (f"--customOpLibrary={name}", f"--option=kiln_custom_op_library=./{name}; {name}"):
        assert "Nothing is wrong" in doctor(system, flag, cwd=system.folder)


def test_python_takes_a_relative_path(linux):
    code = f"""
        import os, onnxruntime_ep_kiln as kiln
        from support.engines import build, trt
        from support.examples import affine_model
        os.chdir({str(linux.folder)!r})
        trt.load_custom_op_library("smoothstep_op.so")
        build(affine_model(), kiln_custom_op_library="histogram_op.so")
        kiln.create_session(affine_model().SerializeToString(), {{"kiln_custom_op_library": "./histogram_op.so;"}})
    """
    run_python(code)


def test_it_stays_loaded_once_it_may_have_threads(system, tmp_path):
    """They start only after the driver is loaded. The control is a library that is unloaded."""
    source = """
        #include <stdio.h>
        #include <stdlib.h>
        #ifdef _WIN32
        #include <windows.h>
        #define dlopen(path, flags) ((flags) ? LoadLibraryA(path) : GetModuleHandleA(path))
        #define dlsym GetProcAddress
        #define dlclose FreeLibrary
        enum { kIfLoaded, kLoad };
        #else
        #include <dlfcn.h>
        enum { kIfLoaded = RTLD_NOW | RTLD_NOLOAD, kLoad = RTLD_NOW };
        #endif
        void use_and_drop(void) {
          void* library = dlopen(getenv("LIBRARY"), kLoad);
          ((void (*)(void))dlsym(library, "kiln_unavailable_reason"))();
          dlclose(library);
          puts(dlopen(getenv("LIBRARY"), kIfLoaded) ? "stays" : "goes");
          fflush(stdout);
        }"""
    user = system.compile_library(tmp_path / f"user{system.library_suffix}", source)
    control = system.compile_library(tmp_path / f"c{system.library_suffix}", "void kiln_unavailable_reason(void) {}")
    for library, verdict in [(system.plugin, "stays\n"), (control, "goes\n")]:
        assert system.run("ort_host", ("load=", user), "call=use_and_drop", LIBRARY=library).stdout == verdict


@pytest.mark.parametrize(
    ("place", "flags", "environment"),
    [
        (".", ["-Wl,-rpath,:$ORIGIN"], None),
        ("lib", ["-Wl,--disable-new-dtags,-rpath,lib:$ORIGIN"], None),
        ("lib", ["-Wl,-rpath,$ORIGIN"], "lib"),
        ("glibc-hwcaps/x86-64-v2", ["-Wl,-rpath,$ORIGIN"], "."),
    ],
)
@pytest.mark.parametrize("indirect", [False, True])
def test_no_relative_entry_of_a_search_path_is_followed_on_linux(linux, tmp_path, place, flags, environment, indirect):
    operators, helper = operators_with_helper(linux, tmp_path / "app", *flags)
    if indirect:
        operators = linux.compile_library(tmp_path / "outer.so", "", "-Wl,--no-as-needed", operators)
    plant_decoy(linux, tmp_path / "downloads" / place / helper.name)
    settings = {"cwd": tmp_path / "downloads", "LD_LIBRARY_PATH": environment}
    preloaded = f"{os.environ.get('LD_PRELOAD', '')} {operators}"  # a sanitizer must stay first
    assert "DECOY" in linux.run("ort_host", LD_PRELOAD=preloaded, **settings).stdout
    text = doctor(linux, f"--customOpLibrary={operators}", expect=1, **settings)
    assert "DECOY" not in text and "libhelper.so might be taken from the working directory" in text, text


def test_a_relative_entry_does_no_harm_where_it_leads_to_the_proper_file(linux, tmp_path):
    operators, _ = operators_with_helper(linux, tmp_path, "-Wl,-rpath,$ORIGIN:")
    assert "HELPER" in doctor(linux, f"--customOpLibrary={operators}", cwd=tmp_path)


def test_a_damaged_library_is_refused(system, tmp_path):
    whole = system.custom_op("smoothstep").read_bytes()
    for content in (b"", b"text", whole[:60], whole[:20] + b"\xff" * 400):
        (path := tmp_path / f"damaged{system.library_suffix}").write_bytes(content)
        assert "cannot be loaded" in doctor(system, ("--customOpLibrary=", path), expect=1)


def test_a_change_of_directory_does_not_move_the_librarys_own_folder(linux, tmp_path):
    (tmp_path / linux.plugin.name).touch()
    plant_decoy(linux, tmp_path / linux.simulator.name)
    code = f"""
        import ctypes, os
        os.chdir({str(linux.folder)!r})
        library = ctypes.CDLL("./{linux.plugin.name}")
        os.chdir({str(tmp_path)!r})
        assert not library.kiln_unavailable_reason()
    """
    assert "DECOY" not in run_python(code, KILN_SIMULATE="sm_86").stdout


def test_the_driver_comes_from_system32_even_if_a_namesake_is_loaded_or_beside_the_program(wine, tmp_path):
    decoy = plant_decoy(wine, tmp_path / "nvcuda.dll")
    host = shutil.copy(wine.program("ort_host"), tmp_path / "host.exe")
    start = [("load=", wine.onnxruntime), "start", ("register=", wine.plugin), "devices"]
    with wine.installed_driver(wine.simulator):
        assert wine.run(host, *start, KILN_SIMULATE=None).stdout == "devices: 1\n"
        assert wine.run(host, ("load=", decoy), *start, KILN_SIMULATE=None).stdout == "DECOY\ndevices: 1\n"
