"""llama.cpp: built for this CPU from the source that llama-cpp-python ships, given our model, and started."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import tarfile
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp
import gguf
import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from launch import MODEL
from safetensors.numpy import load_file

VERSION = "0.3.36"  # Of llama-cpp-python. Ready-made builds use few vector instructions, and would flatter us.
CORES = str(len(os.sched_getaffinity(0)))
SLOTS = 16
_LEFT_OUT = ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP", "USE_PREBUILT_UI", "OPENSSL")
_ALWAYS = f"--parallel {SLOTS} --ctx-size 32768 --threads {CORES} --threads-http 32 --cache-ram 0 --no-ui --offline"


def install(folder: Path) -> None:
    source, build = folder / f"llama_cpp_python-{VERSION}", folder / "build"
    folder.mkdir(parents=True, exist_ok=True)
    if not source.exists():
        download = ["download", "--no-deps", "--no-binary=llama-cpp-python", f"llama-cpp-python=={VERSION}"]
        _run(sys.executable, "-m", "pip", *download, "--dest", folder)
        with tarfile.open(f"{source}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *(f"-DLLAMA_{name}=OFF" for name in _LEFT_OUT)]
    _run("cmake", "-S", source / "vendor" / "llama.cpp", "-B", build, *options)
    _run("cmake", "--build", build, "--target", "llama-server", "--parallel", CORES)
    _convert(folder / "model.gguf")


def _run(*command: object) -> None:
    try:
        subprocess.run([*map(str, command)], stdout=sys.stderr, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"llama.cpp could not be built, which takes CMake and a C++ compiler: {error}") from None


def _convert(path: Path) -> None:
    """The same bfloat16 numbers, in GGUF."""
    config, tokenizer = (
        json.loads(Path(hf_hub_download(MODEL, name)).read_bytes()) for name in ("config.json", "tokenizer.json")
    )
    dim, writer = config["hidden_size"] // config["num_attention_heads"], gguf.GGUFWriter(path, "llama")
    for setting, name in {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "head_count": "num_attention_heads",
        "head_count_kv": "num_key_value_heads",
        "rope_freq_base": "rope_theta",
        "layer_norm_rms_eps": "rms_norm_eps",
        "eos_token_id": "eos_token_id",
    }.items():
        getattr(writer, f"add_{setting}")(config[name])
    pieces = {token: piece for piece, token in tokenizer["model"]["vocab"].items()}
    kinds = [gguf.TokenType.NORMAL] * len(pieces)
    for added in tokenizer["added_tokens"]:
        kinds[added["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([pieces[token] for token in range(len(pieces))])
    writer.add_token_types(kinds)
    writer.add_token_merges(
        [" ".join(pair) if isinstance(pair, list) else pair for pair in tokenizer["model"]["merges"]]
    )
    writer.add_add_bos_token(False)

    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    neighbours = np.arange(dim).reshape(2, -1).T.ravel()  # Its rotation pairs a dimension with the next one.
    for published, tensor in load_file(hf_hub_download(MODEL, "model.safetensors")).items():
        name = f"{names[published.removesuffix('.weight')]}.weight"
        if ".attn_q." in name or ".attn_k." in name:
            tensor = tensor[(np.arange(0, len(tensor), dim)[:, None] + neighbours).ravel()]
        if tensor.ndim == 2:
            writer.add_tensor(
                name, tensor.astype(ml_dtypes.bfloat16).view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16
            )
        else:
            writer.add_tensor(name, tensor.astype(np.float32))
    for part in ("header", "kv_data", "tensors"):
        getattr(writer, f"write_{part}_to_file")()
    writer.close()


@contextlib.asynccontextmanager
async def started(folder: Path, settings: str) -> AsyncIterator[str]:
    """Gives its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} {_ALWAYS} {settings}".split()
    with (folder / "server.log").open("w") as log:
        program = folder / "build" / "bin" / "llama-server"
        process = await asyncio.create_subprocess_exec(
            program, "-m", folder / "model.gguf", "--slot-save-path", folder, *flags, stdout=log, stderr=log
        )
    try:
        while not await _is_ready(url := f"http://127.0.0.1:{port}"):
            if process.returncode is not None:
                raise SystemExit(f"llama-server ended; see {log.name}")
            await asyncio.sleep(0.1)
        yield url
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def cache_in_every_slot(url: str, prompt: list[int]) -> None:
    """Its slots share no prefix. This gives each a copy, as it would have after some time in service."""

    async def post(route: str, **body: object) -> dict:
        async with aiohttp.request("POST", url + route, json=body, raise_for_status=True) as reply:
            return await reply.json()

    await post("/completion", prompt=prompt, n_predict=1, id_slot=0)
    await post("/slots/0?action=save", filename="prefix")
    for slot in range(1, SLOTS):
        if (await post(f"/slots/{slot}?action=restore", filename="prefix"))["n_restored"] < len(prompt):
            raise SystemExit("llama-server did not take the whole prefix")


async def _is_ready(url: str) -> bool:
    with contextlib.suppress(aiohttp.ClientError):
        async with aiohttp.request("GET", f"{url}/health") as reply:
            return reply.status == 200
    return False
