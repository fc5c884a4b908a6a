"""Programs that are loaded without tracing: they are right, and never those of other settings or of another user."""

import dataclasses
import os
import shutil

import jax
import pytest
from msgspec.structs import replace

from jaxserve import installation
from jaxserve.config.settings import Config
from jaxserve.engine import jax_hooks
from jaxserve.engine.runner import program_cache
from jaxserve.engine.runner.program_cache import ProgramCache
from jaxserve.engine.runner.programs.lowering import ProgramName
from jaxserve.engine.runner.programs.stage import Programs
from jaxserve.layers.runtime import Runtime
from jaxserve_sharding.mesh import make_mesh
from tests.support import engines
from tests.support.checkpoints import CHECKPOINTS, expected

NAME = ProgramName("add_requests")  # The quickest to compile.


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(program_cache, "_find_folder", lambda: tmp_path)
    return tmp_path


def open_cache(kernels="xla"):
    return ProgramCache(Config(), kernels)


@pytest.fixture
def programs(folder):
    """A stage whose program NAME is in the cache."""
    made = engines.programs(CHECKPOINTS / "llama3-tiny", "float32")
    open_cache().compile(made, NAME, made.lower(NAME))
    assert open_cache().load(made, NAME)
    return made


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}], ids=["1", "2x2"])
def test_a_warm_start_traces_no_program_and_gives_the_reference_tokens(folder, monkeypatch, layout):
    settings = {"max_num_batched_tokens": 16, **layout}
    engines.start(CHECKPOINTS / "llama3-tiny", **settings)
    shutil.rmtree(folder)  # So the entries are made from programs that JAX's cache had, as after an upgrade.
    jax.clear_caches()
    engines.start(CHECKPOINTS / "llama3-tiny", **settings)

    monkeypatch.delattr(Programs, "lower")
    engine = engines.start(CHECKPOINTS / "llama3-tiny", **settings)
    cases = expected("llama3-tiny")["cases"]
    outputs, _ = engines.run(engine, [engines.make_request(case) for case in cases])
    assert outputs == [case["token_ids"] for case in cases]


def test_a_program_is_not_found_for_another_model_or_other_settings_devices_or_kernels(programs):
    model = programs.model
    changes = [
        {"model": replace(model, spec=replace(model.spec, logit_scale=2.0))},
        {"runtime": Runtime(make_mesh(jax.devices()[1:2]), programs.runtime.kernels)},
        {"limits": dataclasses.replace(programs.limits, max_drafts=1)},
        {"dtype": "bfloat16"},
        {"compiler_options": {"xla_disable_hlo_passes": "rematerialization"}},
    ]
    same = {name: getattr(programs, name) for change in changes for name in change}
    same["stage"] = programs.stage
    assert open_cache().load(Programs(**same), NAME)
    for change in changes:
        assert open_cache().load(Programs(**same | change), NAME) is None, change.keys()
    assert open_cache("native").load(programs, NAME) is None


UPGRADES = {
    "source": lambda patch: patch.setattr(installation, "source_digest", lambda: "newer"),
    "libraries": lambda patch: patch.setattr(installation.importlib.metadata, "version", lambda _: "9.9"),
}
OTHER_ENVIRONMENTS = UPGRADES | {
    "cpu": lambda patch: patch.setattr(program_cache, "cpu_features", lambda: {"sse2"}),
    "flags": lambda patch: patch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true"),
}


@pytest.mark.parametrize("change", OTHER_ENVIRONMENTS)
def test_a_program_is_not_found_in_another_environment(programs, monkeypatch, change):
    OTHER_ENVIRONMENTS[change](monkeypatch)
    monkeypatch.setattr(program_cache, "_INSTALLATION", program_cache._describe_installation())  # As in a new process.
    assert open_cache().load(programs, NAME) is None


@pytest.mark.parametrize("upgrade", UPGRADES)
def test_an_engine_stores_nothing_once_an_upgrade_has_replaced_what_it_imported(folder, monkeypatch, upgrade):
    made = engines.programs(CHECKPOINTS / "llama3-tiny", "float32")
    UPGRADES[upgrade](monkeypatch)
    assert open_cache().compile(made, NAME, made.lower(NAME))
    assert not list(folder.iterdir())


def test_stages_share_no_code_even_if_jax_gives_a_program_one_key_on_all_devices(programs, folder, monkeypatch):
    monkeypatch.setattr(jax_hooks.compilation_cache, "_cache", jax_hooks._TrustedCache(folder))
    monkeypatch.setattr(jax_hooks, "_jax_cache_key", lambda *_, **__: "as-on-a-gpu")
    keys = set()
    for device in jax.devices()[:2]:
        runtime = Runtime(make_mesh([device]), programs.runtime.kernels)
        stage = Programs(programs.model, programs.stage, runtime, programs.limits, programs.dtype, {})
        jax_hooks.compile_and_serialize(stage.lower(NAME))
        keys.add(jax_hooks._last_lookup.key)
    assert len(keys) == 2


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def give_away(path):
    if os.geteuid():
        pytest.skip("only root can give a file to another user")
    os.chown(path, 54321, 54321)


DAMAGE = [flip_a_bit, lambda path: os.truncate(path, 10), lambda path: path.chmod(0o664), give_away]
DAMAGE_NAMES = ["bit", "cut", "writable", "foreign"]


@pytest.mark.parametrize("damage", DAMAGE, ids=DAMAGE_NAMES)
def test_an_entry_that_is_damaged_or_that_others_could_have_written_is_compiled_again(programs, folder, damage):
    [entry] = folder.iterdir()
    damage(entry)
    assert open_cache().load(programs, NAME) is None
    open_cache().compile(programs, NAME, programs.lower(NAME))
    assert open_cache().load(programs, NAME)


@pytest.mark.parametrize("damage", DAMAGE, ids=DAMAGE_NAMES)
def test_the_same_holds_for_the_code_in_jaxs_own_cache(programs, tmp_path_factory, monkeypatch, damage):
    code_folder = tmp_path_factory.mktemp("code")
    monkeypatch.setattr(jax_hooks.compilation_cache, "_cache", jax_hooks._TrustedCache(code_folder))
    open_cache().compile(programs, NAME, programs.lower(NAME))
    [entry] = code_folder.iterdir()
    damage(entry)
    assert open_cache().load(programs, NAME) is None
    open_cache().compile(programs, NAME, programs.lower(NAME))
    assert open_cache().load(programs, NAME)
