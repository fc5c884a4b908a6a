"""`jaxserve convert`, and what it writes. Expected tensors come from the safetensors library."""

import json
import os
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file, save_file

from jaxserve.checkpoint.configs import read_model_config
from jaxserve.checkpoint.loader import WeightLoader
from jaxserve.checkpoint.orbax.reader import ConvertedReader
from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.frontend.inputs.served_model import open_model
from jaxserve_sharding.mesh import make_mesh, sharding
from tests.support.checkpoints import CHECKPOINTS, copy, edit_json, edit_tensors, expected, with_tokenizer
from tests.support.models import against
from tests.support.servers import JAXSERVE, in_engine, jaxserve, until

FORMAT_1 = "qwen2-tiny-format-1"


def test_format_1_serves_the_reference_tokens_and_chat(serve):
    """Never write this folder again: it stands for what users have stored."""
    client, reference = serve(FORMAT_1, "-pp=2").ready().client, expected("qwen2-tiny")
    for case in reference["cases"]:
        assert client.generate(case["prompt"], temperature=0, max_tokens=24).token_ids == case["token_ids"]
    chat = reference["tokenizer"]["chat"]
    assert client.tokenize(chat["messages"]) == chat["token_ids"]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """mistral-tiny with one tensor of zeros, which a chunked store is tempted to leave out."""
    folder = copy("mistral-tiny", tmp_path_factory.mktemp("source"))
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"].fill(0))
    out = tmp_path_factory.mktemp("out")
    done = jaxserve("convert", folder, out)
    assert done.returncode == 0 and f"jaxserve serve {out}" in done.stdout, done.stderr
    assert "MiB of weights" in done.stderr and "WARNING" not in done.stderr
    return folder, out


@pytest.mark.parametrize("devices", [1, 3, 16])
def test_any_mesh_gets_the_same_shards_as_from_safetensors(converted, devices):
    source, out = (open_model(Config(model=str(folder))) for folder in converted)
    assert out.fingerprint() == source.fingerprint() and out.generation_config == source.generation_config
    assert out.tokenizer.encode("Hello, 世界", True) == source.tokenizer.encode("Hello, 世界", True)
    mesh = make_mesh(jax.devices()[:devices])
    for weight in out.model_config.weights(out.model_config.single_stage(devices)).values():
        assert np.array_equal(
            *(WeightLoader(each.model_config, each.tensors, "float16").place(weight, mesh) for each in (source, out))
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-oss-tiny", "gpt-oss-mxfp4", "qwen3-moe-fp8-blocks"])
def test_experts_are_converted_as_they_are_and_give_the_reference(tmp_path, name):
    folder = with_tokenizer(name, tmp_path) if expected(name)["base"] else CHECKPOINTS / name
    assert jaxserve("convert", folder, tmp_path / "out").returncode == 0
    assert against(expected(name)["cases"][0], tmp_path / "out", "float32", 2, native=True)[0].max() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mistral-tiny-gptq", "llama3-tiny-fp8-dynamic"])
def test_a_quantised_checkpoint_is_converted_as_it_is_and_gives_the_reference(tmp_path, name):
    assert jaxserve("convert", CHECKPOINTS / name, tmp_path / "out").returncode == 0
    assert (
        open_model(Config(model=str(tmp_path / "out"))).fingerprint()
        == open_model(Config(model=str(CHECKPOINTS / name))).fingerprint()
    )
    case = expected(name, "-weight-only" * ("fp8" in name))["cases"][0]
    assert against(case, tmp_path / "out", "float32", 3)[1] == case["token_ids"]


def test_orbax_itself_restores_the_tensors_under_their_own_names_onto_a_mesh(converted):
    original, split = load_file(converted[0] / "model.safetensors"), sharding(make_mesh(jax.devices()[:2]), "features")
    target = {name: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=split) for name, each in original.items()}
    restored = ocp.StandardCheckpointer().restore(converted[1] / "weights", target)
    assert all(np.array_equal(restored[name], tensor) for name, tensor in original.items())


def largest(folder):
    return max((folder / "weights").rglob("d/*"), key=lambda path: path.stat().st_size)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (
            lambda folder: (folder / "jaxserve.json").write_text('{"format": 2, "files": 7}'),
            "newer checkpoint format 2",
        ),
        (
            lambda folder: edit_json(folder / "jaxserve.json", remove=["files"]),
            "half-written: jaxserve convert has not",
        ),
        (lambda folder: (folder / "jaxserve.json").unlink(), "half-written: it has Orbax weights"),
        (lambda folder: (folder / "jaxserve.json").write_text('{"form'), "jaxserve.json is cut off"),
        (lambda folder: largest(folder).unlink(), r"half-written: weights/\S+ is missing"),
        (lambda folder: os.truncate(largest(folder), 10), "half-written: .* has 10 of its"),
        (
            lambda folder: (folder / "generation_config.json").unlink(),
            "half-written: generation_config.json is missing",
        ),
        (lambda folder: edit_json(folder / "config.json", {"intermediate_size": 8}), "config.json implies"),
    ],
)
def test_a_folder_that_is_newer_or_not_whole_is_refused_by_name(tmp_path, damage, words):
    damage(folder := copy(FORMAT_1, tmp_path))
    with pytest.raises(StartupError, match=words) as refusal:
        open_model(Config(model=str(folder)))
    assert str(folder) in refusal.value.problem


def test_spoilt_bytes_are_an_error_and_not_zeros(tmp_path):
    folder = copy(FORMAT_1, tmp_path)
    largest(folder).write_bytes(bytes(largest(folder).stat().st_size))
    tensors = ConvertedReader(folder)
    with pytest.raises(StartupError, match="is damaged"):
        for name in tensors.headers:
            tensors.read(name, (slice(None),))


def test_a_whole_checkpoint_with_the_name_of_the_staging_folder_is_left_alone(tmp_path):
    source = copy(FORMAT_1, tmp_path).rename(tmp_path / "out.partial")
    assert "is in the way" in jaxserve("convert", source, tmp_path / "out").stderr
    assert ConvertedReader(source / ".." / source.name).read("model.norm.weight", ()).any()


def test_a_mistake_is_exit_2_and_nothing_is_overwritten(tmp_path):
    (tmp_path / "mine").write_text("kept")
    for model, out, words in [
        (CHECKPOINTS / "qwen2-tiny", tmp_path, "exists already"),
        (CHECKPOINTS / "qwen2-tiny", tmp_path / "mine" / "out", "cannot be written"),
        (CHECKPOINTS / "qwen2-tiny", tmp_path / ("a" * 300), "cannot be written"),
        (tmp_path / "absent", tmp_path / "out", "there is no folder"),
    ]:
        done = jaxserve("convert", model, out)
        assert done.returncode == 2 and words in done.stderr and "Traceback" not in done.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


NOTES_PEAK = """
    import os
    os._exit = lambda status, end=os._exit: (print(open("/proc/self/status").read(), flush=True), end(status))
"""
STALLS = """
    import pathlib, time
    from jaxserve.checkpoint.safetensors_reader import SafetensorsReader
    def read(self, name, index, read=SafetensorsReader.read):
        if "layers.1" in name:
            pathlib.Path(__file__).with_name("stalled").touch()
            time.sleep(300)
        return read(self, name, index)
    SafetensorsReader.read = read
"""


@pytest.mark.slow
@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGTERM])
def test_a_run_that_is_cut_short_leaves_no_checkpoint_and_the_next_one_succeeds(tmp_path, end):
    line, partial = ["convert", CHECKPOINTS / "qwen2-tiny", tmp_path / "out"], tmp_path / "out.partial"
    with subprocess.Popen([*JAXSERVE, *line], env=os.environ | in_engine(tmp_path / "code", "pass", STALLS)) as first:
        try:
            until((tmp_path / "code" / "stalled").exists)
            assert "another jaxserve convert is writing" in jaxserve(*line).stderr
            first.send_signal(end)
            first.wait(60)
        finally:
            first.kill()
    assert not (tmp_path / "out").exists()
    with pytest.raises(StartupError, match="half-written"):
        open_model(Config(model=str(partial)))
    assert jaxserve(*line).returncode == 0 and not partial.exists()
    assert open_model(Config(model=str(tmp_path / "out"))).tensors


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_model_and_a_share_reads_little_more_than_itself(tmp_path):
    def peak_of_converting(layers):
        folder = copy("llama3-tiny", tmp_path / str(layers))
        sizes = {"hidden_size": 2048, "intermediate_size": 4096, "head_dim": 128, "num_hidden_layers": layers}
        edit_json(folder / "config.json", sizes)
        for path in folder.glob("model*"):
            path.unlink()
        shapes = read_model_config(folder).checkpoint_shapes()
        save_file({name: np.ones(shape, np.float16) for name, shape in shapes.items()}, folder / "model.safetensors")
        done = jaxserve(
            "convert", folder, tmp_path / f"out-{layers}", env=in_engine(tmp_path / "code", "pass", NOTES_PEAK)
        )
        size = (folder / "model.safetensors").stat().st_size
        shutil.rmtree(folder)
        return 1024 * int(done.stdout.partition("VmHWM:")[2].split()[0]), size

    (small_peak, small), (large_peak, large) = peak_of_converting(2), peak_of_converting(10)
    assert large_peak - small_peak < (large - small) / 4

    def bytes_read():
        with open("/proc/self/io") as counts:
            return int(counts.readline().split()[1])

    tensors, before, taken = ConvertedReader(tmp_path / "out-10"), bytes_read(), 0
    for name, header in tensors.headers.items():
        if len(header.shape) == 2:
            half = slice(header.shape["down_proj" in name] // 2)
            taken += tensors.read(name, (slice(None), half) if "down_proj" in name else (half,)).nbytes
    assert taken < bytes_read() - before < 1.1 * taken
    assert json.loads((tmp_path / "out-10" / "jaxserve.json").read_text())["format"] == 1
