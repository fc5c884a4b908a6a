"""Later engines read the files that were opened at the start, or say that they were overwritten."""

import os
import resource
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxserve.checkpoint.held_files import WeightsChangedError
from jaxserve.checkpoint.open import open_tensors
from jaxserve.checkpoint.verified import VerifiedTensors
from tests.support.checkpoints import CHECKPOINTS, copy

FORMAT_1 = "qwen2-tiny-format-1"
# A single file, shards with an index, and a converted folder, each with the folder of its original tensors.
SOURCES = {"qwen2-tiny": "qwen2-tiny", "llama3-tiny": "llama3-tiny", FORMAT_1: "qwen2-tiny"}


def original_tensors(name):
    paths = sorted((CHECKPOINTS / SOURCES[name]).glob("*.safetensors"))
    return {key: tensor for path in paths for key, tensor in load_file(path).items()}


def load(opened, expected=None):
    """Reads as an engine does. Returns the tensors and their checksum."""
    tensors = VerifiedTensors(opened.files, expected)
    arrays = {name: tensors.read(name, ()) for name in opened.headers}
    return arrays, tensors.verify()


def files_of(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def largest(opened):
    return opened.files.folder / max(opened.files.stamps, key=lambda stamp: stamp.size).name


def replace_each(folder):
    for path in files_of(folder):
        (folder / "new").write_bytes(bytes(path.stat().st_size))
        (folder / "new").replace(path)


def change_metadata(folder):
    for path in files_of(folder):
        path.chmod(0o400)
        os.utime(path, (1, 1))


def rewrite_unchanged(folder):
    for path in files_of(folder):
        path.write_bytes(path.read_bytes())


def flip_one_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def flip_one_bit_and_keep_the_time(path):
    status = path.stat()
    flip_one_bit(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def cut_short(path):
    os.truncate(path, 100)


@pytest.mark.parametrize("change", [shutil.rmtree, replace_each, change_metadata, rewrite_unchanged])
@pytest.mark.parametrize("name", SOURCES)
def test_the_weights_of_the_start_are_read_whatever_becomes_of_the_folder(tmp_path, name, change):
    folder = copy(name, tmp_path)
    opened = open_tensors(folder)
    _, checksum = load(opened)
    change(folder)
    arrays, _ = load(opened, checksum)
    assert all(np.array_equal(arrays[key], tensor) for key, tensor in original_tensors(name).items())


def test_links_to_blobs_that_are_deleted_are_read_as_in_the_hubs_cache(tmp_path):
    blobs = copy("llama3-tiny", tmp_path)
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(blob)
    opened = open_tensors(snapshot)
    shutil.rmtree(blobs)
    arrays, _ = load(opened)
    assert all(np.array_equal(arrays[key], tensor) for key, tensor in original_tensors("llama3-tiny").items())


@pytest.mark.parametrize("change", [flip_one_bit, flip_one_bit_and_keep_the_time, cut_short])
@pytest.mark.parametrize("name", SOURCES)
def test_a_later_engine_refuses_a_file_that_was_overwritten(tmp_path, name, change):
    opened = open_tensors(copy(name, tmp_path))
    _, checksum = load(opened)
    change(largest(opened))
    with pytest.raises(WeightsChangedError, match=name):
        load(opened, checksum)


def test_the_first_engine_refuses_a_file_that_is_overwritten_while_it_loads(tmp_path):
    opened = open_tensors(copy("qwen2-tiny", tmp_path))
    tensors = VerifiedTensors(opened.files, None)
    tensors.read("model.norm.weight", ())
    flip_one_bit(largest(opened))
    tensors.read("model.embed_tokens.weight", ())
    with pytest.raises(WeightsChangedError, match=r"model\.safetensors was overwritten"):
        tensors.verify()


def test_files_are_closed_with_their_last_user():
    opened = open_tensors(CHECKPOINTS / "llama3-tiny")
    descriptors = list(opened.files.descriptors.values())
    assert len(descriptors) == 3
    del opened
    for descriptor in descriptors:
        with pytest.raises(OSError, match="Bad file descriptor"):
            os.fstat(descriptor)


@pytest.mark.parametrize(("hard", "words"), [(resource.getrlimit(resource.RLIMIT_NOFILE)[1], "opened"), (32, "ulimit")])
def test_a_low_limit_on_open_files_is_raised_or_named(hard, words):
    code = f"""if True:
        import pathlib, resource
        from jaxserve.checkpoint.open import open_tensors
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, {hard}))
        open_tensors(pathlib.Path({str(CHECKPOINTS / FORMAT_1)!r}))
        print("opened")
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert words in (done.stdout + done.stderr).splitlines()[-1]
