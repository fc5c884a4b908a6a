"""The compile cache under real servers: warm, damaged, read-only, and for a user without a home."""

import os
import shutil
import stat
import tempfile

import pytest

from jaxserve import cache_home
from jaxserve.supervisor.compile_cache import compile_cache_variables
from tests.support.checkpoints import expected
from tests.support.servers import Server, as_stranger, read_only

CASE = expected("qwen2-tiny")["cases"][0]
FLAGS = "qwen2-tiny", "--max-num-batched-tokens=2"
MISS = "PERSISTENT COMPILATION CACHE MISS"
NO_COMPILING_OR_TRACING = """
    from jaxserve.engine.runner.programs.stage import Programs
    from jaxserve_kernels.native import library
    library.build = Programs.lower = None
"""


def at_home(home):
    return {"HOME": home, "XDG_CACHE_HOME": None, "JAX_COMPILATION_CACHE_DIR": None, "JAX_EXPLAIN_CACHE_MISSES": "1"}


def served_log(server):
    reply = server.ready().client.generate(CASE["prompt"], temperature=0, max_tokens=24)
    assert reply.token_ids == CASE["token_ids"] and "native attention" in server.log
    return server.log


@pytest.fixture(scope="module")
def warm_home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warm")
    with Server(folder / "server", *FLAGS, env=at_home(str(folder / "home"))) as server:
        assert MISS in served_log(server)
    return folder / "home"


@pytest.mark.slow
def test_entries_and_a_library_that_a_full_disk_cut_short_are_made_once_more(serve, warm_home, tmp_path):
    home = shutil.copytree(warm_home, tmp_path / "home")
    files = [*home.rglob("*.xla"), *home.rglob("forward-*"), *home.rglob("kernels-*.so")]
    assert len(files) > 5
    for index, file in enumerate(files):
        os.truncate(file, file.stat().st_size // 2 if index % 2 or file.suffix == ".so" else 0)
    first, second = (served_log(serve(*FLAGS, env=at_home(str(home)))) for _ in range(2))
    assert MISS in first and "Error" not in first
    assert MISS not in second


@pytest.mark.slow
def test_a_read_only_cache_saves_every_compile_and_every_trace(serve, warm_home):
    with read_only(warm_home):
        env = at_home(str(warm_home))
        log = served_log(serve(*FLAGS, env=env, prefix=as_stranger(), engine_code=NO_COMPILING_OR_TRACING))
    assert MISS not in log and "Error" not in log and log.count("cannot be written") == 1


@pytest.fixture
def homeless(monkeypatch, tmp_path):
    """The folder of temporary files of a user whose home cannot be made."""
    (tmp_path / "file").touch()
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    cache_home.private_temporary_folder.cache_clear()
    yield tmp_path
    cache_home.private_temporary_folder.cache_clear()


@pytest.mark.parametrize("squatter", [None, "an open folder", "a link"])
def test_without_a_home_programs_go_to_a_temporary_folder_that_no_one_else_can_enter(homeless, caplog, squatter):
    usual = homeless / f"jaxserve-{os.geteuid()}"
    if squatter == "an open folder":
        usual.mkdir()
        usual.chmod(0o777)
    elif squatter == "a link":
        usual.symlink_to(homeless)
    folder = compile_cache_variables()["JAX_COMPILATION_CACHE_DIR"]
    private = os.path.dirname(folder)
    assert os.lstat(private).st_mode == stat.S_IFDIR | 0o700 and os.path.dirname(private) == str(homeless)
    assert (private == str(usual)) == (squatter is None) and folder in caplog.text
