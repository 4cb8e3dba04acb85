"""The cache holds machine code, so nobody else may be able to write it. Wine shows access lists as modes."""

import grp
import os
import pwd
import stat

import onnx
import pytest

from support import assert_close, random
from support.examples import affine, affine_model
from support.systems import feeding, written

X = random([2, 8])
OTHER = 65534  # nobody
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture
def cache(tmp_path):
    mask = os.umask(0)
    yield tmp_path / "caches" / "kiln"
    os.umask(mask)


def use(system, cache):
    """Runs a model in a new process. Gives whether the cache served it, and the warnings about the cache."""
    folder = cache.parents[1]
    onnx.save(affine_model(), folder / "m.onnx")
    steps = ["option=kiln_specialize=none", ("open=", folder / "m.onnx"), *feeding(folder, {"x": X}), ("run=", folder)]
    process = system.host(*steps, ("load=", system.plugin), "statistics", KILN_CACHE_DIR=cache)
    assert_close(written(folder / "y", X), affine(X))
    # On Windows, ONNX Runtime may write its log in UTF-16.
    warnings = [line for line in process.stderr.replace("\0", "").splitlines() if "The cache in" in line]
    return '"kernels_compiled": 0' in process.stdout, warnings


def modes(paths):
    return {stat.S_IMODE(path.stat().st_mode) for path in paths}


def test_it_is_made_private_whatever_the_umask(system, cache):
    assert use(system, cache) == (False, [])
    # Wine gives the group what it gives the owner, and takes all rights to include running.
    blurred = 0o170 if system.name == "windows" else 0
    assert {mode | blurred for mode in modes([cache, cache.parent])} == {0o700 | blurred}
    assert {mode | blurred for mode in modes(cache.iterdir())} == {0o600 | blurred}
    assert modes([cache.parents[1] / "y"]).pop() & stat.S_IROTH  # an ordinary file
    assert use(system, cache) == (True, [])


def test_a_folder_that_others_can_only_read_is_used(system, cache):
    use(system, cache)
    for path in [*cache.iterdir(), cache]:
        path.chmod(0o755 if path.is_dir() else 0o644)
    assert use(system, cache) == (True, [])


def assert_ignored(system, cache, why):
    before = {path: path.stat().st_mtime_ns for path in cache.iterdir()}
    served, (warning,) = use(system, cache)
    assert not served and f"{why}, so it is ignored" in warning
    assert why in system.run("kiln", "doctor", expect=1, KILN_CACHE_DIR=cache).stdout
    assert {path: path.stat().st_mtime_ns for path in cache.iterdir()} == before


@pytest.mark.parametrize("mode", [0o707, 0o1777])
def test_a_folder_that_anyone_can_write_is_ignored_with_a_warning(system, cache, mode):
    use(system, cache)
    cache.chmod(mode)
    assert_ignored(system, cache, "can be written by other users")


def test_an_entry_that_anyone_can_write_is_rebuilt(system, cache):
    use(system, cache)
    for path in cache.iterdir():
        path.chmod(0o666)
    assert use(system, cache) == (False, [])
    assert use(system, cache) == (True, [])


@needs_root
def test_what_another_user_owns_is_not_used(system, cache):
    use(system, cache)
    for path in cache.iterdir():
        os.chown(path, OTHER, -1)
    assert use(system, cache) == (False, [])
    os.chown(cache, OTHER, -1)
    assert_ignored(system, cache, "belongs to another user" if system.name == "linux" else "by other users")


@needs_root
def test_a_folder_that_a_shared_group_can_write_is_ignored(linux, cache):
    use(linux, cache)
    os.chown(cache, -1, OTHER)
    cache.chmod(0o770)
    assert_ignored(linux, cache, "can be written by other users")


def test_a_folder_that_only_the_users_own_group_can_write_is_used(linux, cache):
    group = grp.getgrgid(os.getegid())
    if group.gr_name != pwd.getpwuid(os.geteuid()).pw_name or group.gr_mem:
        pytest.skip("this user has no group of its own")
    use(linux, cache)
    for path in [*cache.iterdir(), cache]:
        path.chmod(0o775 if path.is_dir() else 0o664)
    assert use(linux, cache) == (True, [])
