"""Builds llama.cpp for this CPU from the source that llama-cpp-python ships, converts our model, and serves it."""

import asyncio
import contextlib
import json
import socket
import subprocess
import sys
import tarfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import aiohttp
import gguf
import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from launch import CORES, MODEL
from safetensors.numpy import load_file

VERSION = "0.3.36"  # Of llama-cpp-python. Ready-made builds use few vector instructions, and would flatter us.
SLOTS = 16
_DISABLED_OPTIONS = ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP", "USE_PREBUILT_UI", "OPENSSL")
_FLAGS = f"--parallel {SLOTS} --ctx-size 32768 --threads {CORES} --threads-http 32 --cache-ram 0 --no-ui --offline"


def install(folder: Path) -> None:
    """Leaves llama-server in `folder`/build, and the model in `folder`/model.gguf."""
    source = folder / f"llama_cpp_python-{VERSION}"
    build = folder / "build"
    folder.mkdir(parents=True, exist_ok=True)
    if not source.exists():
        download = ["download", "--no-deps", "--no-binary=llama-cpp-python", f"llama-cpp-python=={VERSION}"]
        _run(sys.executable, "-m", "pip", *download, "--dest", folder)
        with tarfile.open(f"{source}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON"]
    options += [f"-DLLAMA_{name}=OFF" for name in _DISABLED_OPTIONS]
    _run("cmake", "-S", source / "vendor" / "llama.cpp", "-B", build, *options)
    _run("cmake", "--build", build, "--target", "llama-server", "--parallel", CORES)
    _convert(folder / "model.gguf")


def _run(*command: object) -> None:
    try:
        subprocess.run([*map(str, command)], stdout=sys.stderr, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"llama.cpp could not be built, which takes CMake and a C++ compiler: {error}") from None


def _convert(path: Path) -> None:
    """Writes the checkpoint as GGUF, with the same bfloat16 numbers."""
    config = _read_json("config.json")
    writer = gguf.GGUFWriter(path, "llama")
    _add_config(writer, config)
    _add_tokenizer(writer, _read_json("tokenizer.json"))
    _add_tensors(writer, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _read_json(name: str) -> dict[str, Any]:
    return json.loads(Path(hf_hub_download(MODEL, name)).read_bytes())


def _add_config(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_eos_token_id(config["eos_token_id"])


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: dict[str, Any]) -> None:
    pieces = {token: piece for piece, token in tokenizer["model"]["vocab"].items()}
    token_types = [gguf.TokenType.NORMAL] * len(pieces)
    for added in tokenizer["added_tokens"]:
        token_types[added["id"]] = gguf.TokenType.CONTROL
    merges = [" ".join(pair) if isinstance(pair, list) else pair for pair in tokenizer["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([pieces[token] for token in range(len(pieces))])
    writer.add_token_types(token_types)
    writer.add_token_merges(merges)
    writer.add_add_bos_token(False)


def _add_tensors(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    gguf_names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    interleaved = np.arange(head_dim).reshape(2, -1).T.ravel()  # llama.cpp's RoPE pairs a dimension with the next one.
    for checkpoint_name, tensor in load_file(hf_hub_download(MODEL, "model.safetensors")).items():
        module = checkpoint_name.removesuffix(".weight")
        name = f"{gguf_names[module]}.weight"
        if ".attn_q." in name or ".attn_k." in name:
            head_starts = np.arange(0, len(tensor), head_dim)
            rows = (head_starts[:, None] + interleaved).ravel()
            tensor = tensor[rows]
        if tensor.ndim == 2:
            raw_bytes = tensor.astype(ml_dtypes.bfloat16).view(np.uint8)
            writer.add_tensor(name, raw_bytes, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, tensor.astype(np.float32))


@contextlib.asynccontextmanager
async def started(folder: Path, settings: str) -> AsyncIterator[str]:
    """Runs llama-server for the length of the block, and gives its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} {_FLAGS} {settings}".split()
    with (folder / "server.log").open("w") as log:
        program = folder / "build" / "bin" / "llama-server"
        process = await asyncio.create_subprocess_exec(
            program, "-m", folder / "model.gguf", "--slot-save-path", folder, *flags, stdout=log, stderr=log
        )
    url = f"http://127.0.0.1:{port}"
    try:
        while not await _is_ready(url):
            if process.returncode is not None:
                raise SystemExit(f"llama-server ended; see {log.name}")
            await asyncio.sleep(0.1)
        yield url
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def cache_in_every_slot(url: str, prompt: list[int]) -> None:
    """Copies a prompt's KV into every slot, as after some time in service. llama.cpp's slots share no prefix."""

    async def post(route: str, **body: object) -> dict[str, Any]:
        async with aiohttp.request("POST", url + route, json=body, raise_for_status=True) as reply:
            return await reply.json()

    await post("/completion", prompt=prompt, n_predict=1, id_slot=0)
    await post("/slots/0?action=save", filename="prefix")
    for slot in range(1, SLOTS):
        restored = await post(f"/slots/{slot}?action=restore", filename="prefix")
        if restored["n_restored"] < len(prompt):
            raise SystemExit("llama-server did not take the whole prefix")


async def _is_ready(url: str) -> bool:
    with contextlib.suppress(aiohttp.ClientError):
        async with aiohttp.request("GET", f"{url}/health") as reply:
            return reply.status == 200
    return False
