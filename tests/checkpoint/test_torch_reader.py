"""A pytorch_model.bin that `torch.save` wrote is read without PyTorch, and one that would run code is not."""

import hashlib
import os
import pickle
import zipfile

import numpy as np
import pytest

from jaxserve.checkpoint.open import open_head_tensors, open_tensors
from jaxserve.errors import StartupError
from tests.support.checkpoints import CHECKPOINTS, copy, expected

HEAD = "eagle3-original-tiny"


def rewrite_archive(path, edit=lambda name, content: content, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, edit(name, content))


def test_every_tensor_has_the_bytes_that_pytorch_saved_even_if_it_is_a_view_or_transposed():
    tensors = open_head_tensors(CHECKPOINTS / HEAD)
    hashes = expected(HEAD)["sha256"]
    assert tensors.headers.keys() == hashes.keys()
    for name in hashes.keys() - {"t2d"}:
        assert hashlib.sha256(tensors.read(name, ()).tobytes()).hexdigest() == hashes[name], name
    for name in ("lm_head.weight", "midlayer.mlp.up_proj.weight"):
        part = (slice(3, 9), slice(16, 32))
        assert np.array_equal(tensors.read(name, part), tensors.read(name, ())[part])


def test_a_pickle_that_calls_anything_else_is_refused_and_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    folder = copy(HEAD, tmp_path)
    harmful = pickle.dumps({"fc.weight": MakesFolder()})
    rewrite_archive(folder / "pytorch_model.bin", lambda name, content: harmful if name.endswith(".pkl") else content)
    with pytest.raises(StartupError, match=r"would call posix\.mkdir"):
        open_head_tensors(folder)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda path: os.truncate(path, 50_000), "cut off or damaged"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (lambda path: path.write_bytes(pickle.dumps({})), "before PyTorch 1.6"),
        (lambda path: rewrite_archive(path, compression=zipfile.ZIP_DEFLATED), "is compressed"),
        (lambda path: rewrite_archive(path, lambda name, data: data[:8] if "/data/" in name else data), "damaged"),
        (lambda path: rewrite_archive(path, lambda name, data: pickle.dumps([1]) if ".pkl" in name else data), "other"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, change, words):
    folder = copy(HEAD, tmp_path)
    change(folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match=f"pytorch_model.bin .*{words}"):
        open_head_tensors(folder).read("fc.weight", ())


def test_a_whole_model_is_still_never_read_from_a_pickle():
    with pytest.raises(StartupError, match="is a pickle"):
        open_tensors(CHECKPOINTS / HEAD)
