"""The engine's real programs, compiled by `jaxserve plan --compile` for GPUs that are not there.

What is asserted is read from the dumps of XLA, Mosaic and ptxas. Layers are alike, so most cases compile a few.
"""

import json
import re

import pytest

from jaxserve_sharding.gpus import GPUS
from tests.support.checkpoints import CHECKPOINTS, REGISTER_FAMILIES, copy, edit_json
from tests.support.gpu_compile import MARKS, SHARED_MEMORY, compile_plan, fate_of_large_arguments
from tests.support.servers import in_engine, jaxserve

pytestmark = MARKS

# These are the real models' sizes, where they differ from Llama-3.1-8B's.
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
MISTRAL_7B = {"architectures": ["MistralForCausalLM"], "vocab_size": 32000, "sliding_window": 4096}
HOST_CACHE = "--kv-offloading-size 100"
CASES = {
    "8b-1-h100": ({}, 3, "--gpu h100"),
    "8b-2-h100-fp8-kv": ({}, 2, f"--gpu h100 -tp 2 --max-model-len 16000 --kv-cache-dtype fp8 {HOST_CACHE}"),
    "8b-2-h100-all-layers": ({}, 32, "--gpu h100 -tp 2 --max-model-len 16000"),
    "8b-1-h20-driver-535": ({}, 2, "--gpu h20 --max-model-len 32768 --driver-version=535.104.05"),
    "70b-4-a100": (LLAMA_70B, 2, f"--gpu a100-80gb -tp 4 {HOST_CACHE}"),
    "7b-4-v100": (MISTRAL_7B, 2, "--gpu v100-16gb -tp 4 --dtype float16 --max-model-len 32768"),
    "7b-4-v100-fp8-kv": (MISTRAL_7B, 2, "--gpu v100-16gb -tp 4 --dtype float16 --kv-cache-dtype fp8"),
}
FOR_RELEASE = ("8b-2-h100-all-layers", "8b-1-h20-driver-535", "7b-4-v100-fp8-kv")
PAGES = 33_333


def compile_case(folder, changes, layers, flags, env=None):
    edit_json((model := copy("llama-3.1-8b-shape", folder)) / "config.json", changes | {"num_hidden_layers": layers})
    made = compile_plan(model, f"{flags} --num-gpu-blocks-override={PAGES}", env)
    made.layers, made.flags = layers, flags
    return made


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[pytest.mark.release] * (name in FOR_RELEASE)) for name in CASES]
)
def case(request, tmp_path_factory):
    made = compile_case(tmp_path_factory.mktemp("compiled"), *CASES[request.param])
    assert (len(made.forwards), len(made.samplers)) == (2, 3)
    return made


def test_each_gpu_gets_its_kernels_in_every_layer_with_no_spill_and_within_its_shared_memory(case):
    gpu = case.plan["gpu"]
    if gpu not in SHARED_MEMORY:
        assert case.compiled["attention_backend"] == "xla" and "The slower xla version serves" in case.log
        assert not any("mosaic_gpu" in text for text in case.forwards)
        return
    assert case.compiled["attention_backend"] == "pallas"
    num_kernels = sorted(text.count('custom_call_target="mosaic_gpu') for text in case.forwards)
    assert num_kernels == [2 * case.layers, 3 * case.layers]  # The decode step has no prefill kernel.
    assert case.ptxas and set(re.findall(r"(\d+) bytes spill", "".join(case.ptxas))) == {"0"}
    assert "serialized" not in "".join(case.ptxas)  # What ptxas says when it takes the asynchrony out of wgmma.
    sizes = [int(re.search(r"smem_scratch_bytes=(\d+)", text)[1]) for text in case.resources]
    assert sizes and max(sizes) + 1024 <= SHARED_MEMORY[gpu]  # The barriers come on top.
    ptx, hopper = "".join(case.ptx), gpu != "a100-80gb"
    assert set(re.findall(r"\.target (\w+)", ptx)) == {"sm_90a" if hopper else "sm_80"}
    assert ["wgmma." in ptx, "cp.async.bulk" in ptx, "cp.async.cg" in ptx, "mma.sync" in ptx] == [
        hopper,
        hopper,
        not hopper,
        True,
    ]
    if not hopper:  # A block is eight copies, each a group of its own, and one block may still be on its way.
        for kernel in [text for text in case.ptx if "mma.sync" in text]:
            assert set(re.findall(r"cp.async.wait_group\s+(\d+)", kernel)) == {"0", "8"}
            assert kernel.count("cp.async.commit_group") == 3 * 8


def test_a_layer_is_ten_launches_in_decode_and_twelve_in_the_largest_step(case):
    if case.flags != CASES["8b-1-h100"][2]:  # With several GPUs, each block also has an all-reduce and then an add.
        assert case.compiled["attention_backend"] == "xla" or case.compiled["decode_launches_per_layer"] <= 14
        return
    assert case.compiled["decode_launches_per_layer"] <= 10 and case.compiled["largest_launches_per_layer"] <= 12
    # The figure is counted in the HLO. XLA's own list of what it launches must agree, from one QKV matmul to the next.
    forward = max(case.decode_launches, key=lambda text: text.count("kCublasLtMatmul"))
    launches = re.findall(r"^ +\d+: (\w+)", forward, re.M)
    matmuls = [index for index, kind in enumerate(launches) if kind == "kCublasLtMatmul"]
    assert len(matmuls) == 4 * case.layers
    assert matmuls[8] - matmuls[4] == case.compiled["decode_launches_per_layer"]


def test_the_kv_pool_has_the_bytes_of_its_type(case):
    token_bytes = case.plan["kv_cache_bytes_per_device"] * case.plan["devices"] / case.plan["kv_cache_tokens"]
    assert token_bytes == case.layers * 2 * 8 * 128 * (1 if "fp8" in case.flags else 2)
    for text in case.forwards:
        [(rows, width)] = set(re.findall(rf"= \w+16\[{PAGES + 1},(\d+),(\d+)\]\S* parameter", text))
        assert 2 * int(rows) * int(width) * case.layers * PAGES == case.plan["kv_cache_bytes_per_device"]


def test_a_layer_has_four_matmuls_and_no_weight_or_pool_is_copied_or_transposed(case):
    for text in case.forwards:
        fates = fate_of_large_arguments(text)
        assert fates.count("matmul") == 4 * case.layers and "copy" not in fates
        assert len(re.findall(r'parameter\(\d+\).*op_name="buffers.kv_cache', text)) >= case.layers
        assert text.partition("\n")[0].count("may-alias") > case.layers  # Each pool is updated in place.
    assert all(set(fate_of_large_arguments(text)) == {"matmul"} for text in case.samplers)


def test_the_host_caches_copies_need_no_collective_and_write_the_pool_in_place(case):
    assert len(case.copies) == (3 if HOST_CACHE in case.flags else 0)  # Two sizes of gather, and a scatter.
    for text in case.copies:
        operations = re.findall(r"= \S+ ([\w-]+)\(", text[text.index("\nENTRY ") :])
        is_scatter = "jit__scatter" in text
        assert set(operations) <= {"parameter", "fusion", "bitcast"}
        assert operations.count("fusion") == (case.layers if is_scatter else 1)
        assert text.partition("\n")[0].count("may-alias") == (case.layers if is_scatter else 0)


def test_layers_of_different_windows_and_page_sizes_share_the_pool_without_a_copy(tmp_path):
    blocks = [(8, 1024, 4096), (4, None, 4096), (4, None, 4096), (8, 1024, 4096)]
    family = {"architectures": ["PatchworkForCausalLM"], "model_type": "patchwork", "head_size": 128, "qk_norm": False}
    env = in_engine(tmp_path / "site", "pass", REGISTER_FAMILIES)
    made = compile_case(tmp_path, family | {"blocks": blocks}, 4, "--gpu h100 --max-num-batched-tokens 256", env)
    assert made.compiled["attention_backend"] == "pallas" and made.compiled["decode_cuda_graphs"] == 2
    assert set(re.findall(r"(\d+) bytes spill", "".join(made.ptxas))) == {"0"}
    for text in made.forwards:
        assert len(set(re.findall(r"buffers.kv_cache\[\d+\]", text))) == 1
        fates = fate_of_large_arguments(text)
        num_attention_kernels = text.count('custom_call_target="mosaic_gpu') - 4  # The merges read no pool.
        assert fates.count("read") >= num_attention_kernels >= 4 and "copy" not in fates


def test_the_kv_and_the_hidden_states_are_written_by_plain_stores(case):
    assert any("scatter" in text and "st.global" in text for text in case.xla_ptx)
    assert not re.findall(r"atom\.\S*cas", "".join(case.xla_ptx))


def test_a_gpu_that_the_kv_pool_fills_logs_no_error(tmp_path):
    model = copy("llama-3.1-8b-shape", tmp_path)
    edit_json(model / "config.json", {"num_hidden_layers": 1})
    done = jaxserve("plan", model, "--gpu=v100-32gb", "--max-num-batched-tokens=8", "--compile", "--json")
    plan = json.loads(done.stdout)
    held = plan["kv_cache_bytes_per_device"] + plan["weights_bytes_per_device"]
    assert held > 0.8 * GPUS["v100-32gb"].memory, "XLA complains only above this share"
    assert "engine:" not in done.stderr and "ERROR" not in done.stderr


def test_the_only_collectives_are_all_reduces_two_a_layer_and_one_for_the_embedding_and_nothing_is_sorted(case):
    wanted = 2 * case.layers + 1 if case.plan["devices"] > 1 else 0
    assert case.compiled["all_reduces"] == wanted
    for text in case.forwards:
        found = re.findall(r"= \(*(\w+)\[.* all-reduce(?:-start)?\(.*channel_id=(\d+)", text)
        assert [*{channel: dtype for dtype, channel in found}.values()] == [
            "f16" if "v100" in case.flags else "bf16"
        ] * wanted
    for text in case.forwards + case.samplers:
        assert not re.findall(
            r" (all-gather|all-to-all|collective-permute|reduce-scatter|sort)[\w-]*\(|RadixSort", text
        )


def test_a_decode_step_on_hopper_is_two_graphs_with_no_nccl_call_unless_the_driver_is_old(case):
    figures = [case.compiled[f"decode_{name}"] for name in ("cuda_graphs", "launches_outside_graphs", "nccl_calls")]
    if "driver" in case.flags:
        assert figures[1] > 5 * case.layers and figures[2] == 0
    elif case.plan["gpu"] in ("h100", "h20"):
        assert figures == [2, 0, 0]
        assert [re.findall(r"^\d+: (\w+)", text, re.M) for text in case.decode_launches] == [["kCommandBuffer"]] * 2
        assert ("kCollectiveKernel" in "".join(case.decode_launches)) == (case.plan["devices"] > 1)
    else:
        assert figures[2] >= 2 * case.layers


def computation(text, name):
    return re.search(rf"^%{re.escape(name)} .*?^}}", text, re.M | re.S)[0]


def logits_sized(text, case):
    """The operations whose result has a row of the vocabulary for each request."""
    vocabulary = (32_000 if "v100" in case.flags else 128_256) // case.plan["devices"]
    return re.findall(rf" = f32\[\d+,(?:1,)?{vocabulary}\]\S* ([\w-]+)\(", text)


def logits_readers(text, name, case):
    """The result type of each kernel in this computation that reads the logits."""
    kernels = re.findall(r" = (.*) fusion\(.*calls=%([\w.]+)", computation(text, name))
    return [result for result, code in kernels if "parameter" in logits_sized(computation(text, code), case)]


def test_top_k_and_top_p_find_three_of_thirty_bits_in_each_read_of_the_logits(case):
    for text in case.samplers[:2]:
        bodies = re.findall(r'body=%([\w.]+).*op_name="jit\(sample\)/cond/\w+/cond/', text)
        assert len(bodies) == 2
        for body in bodies:
            [sums] = logits_readers(text, body, case)
            assert sums.count("f32[") == 2**3 - 1


def test_greedy_sampling_makes_no_copy_of_the_logits(case):
    for text in case.samplers[:2]:
        entry = text[text.index("\nENTRY ") :]
        greedy = re.search(r"s32\[\d+\]\S*\) conditional.*true_computation=%([\w.]+)", entry)[1]
        assert logits_readers(text, greedy, case)
        operations = logits_sized(entry + computation(text, greedy), case)
        writes = [operation for operation in operations if operation not in ("parameter", "bitcast")]
        assert len(writes) <= 1, "only the head's matmul writes them"


def test_the_plan_takes_the_compilers_figure_and_the_estimate_is_near_it(case):
    working = case.plan["working_bytes_per_device"]
    assert working == case.compiled["working_bytes"] > case.compiled["temp_bytes"] > 0
    assert case.estimate["working_bytes_per_device"] == pytest.approx(working, rel=0.25)


@pytest.mark.release
def test_safe_mode_has_no_graph_no_pallas_and_no_all_reduce_of_xlas_own_and_fits_beside_the_same_pool(tmp_path):
    flags = "--gpu h100 -tp 2 --attention-backend xla --enforce-eager --disable-custom-all-reduce"
    safe = compile_case(tmp_path, {}, 1, flags)
    assert safe.compiled["decode_cuda_graphs"] == 0 and safe.compiled["decode_nccl_calls"] > 3
    assert not re.findall("mosaic_gpu|__triton_collective", "".join(safe.forwards + safe.samplers))
    assert safe.compiled["working_bytes"] < safe.estimate["working_bytes_per_device"] + 2**27


def quantised(name, **changes):
    settings = json.loads((CHECKPOINTS / name / "config.json").read_text())["quantization_config"]
    return {"quantization_config": settings | changes}


@pytest.mark.parametrize("gpu", [pytest.param("h100", marks=pytest.mark.release), "a100-80gb"])
def test_gptq_with_adapters_is_unpacked_by_the_kernel_and_needs_no_more_collectives(tmp_path, gpu):
    made = compile_case(
        tmp_path,
        quantised("mistral-tiny-gptq", group_size=128),
        3,
        f"--gpu {gpu} -tp 4 --enable-lora --kv-cache-dtype fp8",
    )
    assert made.compiled["linear_backend"] == "pallas" and made.compiled["all_reduces"] == 3 * 2 + 1
    assert sorted(text.count('custom_call_target="mosaic_gpu') for text in made.forwards) == [3 * 3, 3 * (2 + 4)]
    assert gpu != "h100" or (made.compiled["decode_cuda_graphs"], made.compiled["decode_nccl_calls"]) == (2, 0)
    assert not re.findall(r" (all-gather|all-to-all|collective-permute|reduce-scatter)", "".join(made.forwards))
    assert set(re.findall(r"(\d+) bytes spill", "".join(made.ptxas))) == {"0"}
    assert max(int(re.search(r"smem_scratch_bytes=(\d+)", text)[1]) for text in made.resources) < SHARED_MEMORY[gpu]
    # The largest step unpacks its matrices. All of them at once would be 312 MiB more.
    assert made.compiled["working_bytes"] < made.estimate["working_bytes_per_device"] + 2**27
    kernels = [text for text in made.ptx if "0x000F000F" in text]
    assert len(kernels) == 4 and not any(re.search(r"cvt\.rn\.\w+\.[us]\d", text) for text in kernels)
    assert all(("cp.async.bulk" in text) == (gpu == "h100") and "mma.sync" in text for text in kernels)
    for kernel in kernels * (gpu != "h100"):  # A stage is two copies, and two more stages may still be on their way.
        assert set(re.findall(r"cp.async.wait_group\s+(\d+)", kernel)) <= {"0", "4"} and "cp.async.wait_group" in kernel
        assert kernel.count("cp.async.commit_group") % 2 == 0 < kernel.count("cp.async.commit_group") <= 4 * 2


@pytest.mark.release
@pytest.mark.parametrize(
    ("name", "gpu", "operand"),
    [("w8a8", "a100-80gb", "s8"), ("fp8-dynamic", "h100", "f8e4m3fn"), ("fp8-dynamic", "a100-80gb", None)],
)
def test_eight_bit_checkpoints_multiply_in_eight_bits_where_the_gpu_can(tmp_path, name, gpu, operand):
    made = compile_case(tmp_path, quantised(f"llama3-tiny-{name}"), 1, f"--gpu {gpu} --attention-backend xla")
    decode = min(made.forwards, key=lambda text: text.count("[8192,"))
    assert "copy" not in fate_of_large_arguments(decode, min_size=2**22)
    assert decode.count('custom_call_target="mosaic_gpu') == (0 if operand else 4)
    assert operand or set(re.findall(r"(\d+) bytes spill", "".join(made.ptxas))) == {"0"}
    for text in made.forwards:
        activations = set(re.findall(r"= (s8|f8e4m3fn)\[(?:32|8192),\d+\]", text))
        assert activations == ({operand} if operand else set())
        assert not operand or not re.findall(r"= (?:bf16|f16|f32|s32)\[28672,4096\]", text), "a matrix was widened"


def test_an_embedding_model_has_no_head_and_its_step_is_one_cuda_graph_and_three_kernels(tmp_path):
    made = compile_case(tmp_path, {}, 1, "--gpu h100 -tp 2 --runner pooling --max-num-batched-tokens 256")
    assert made.compiled["attention_backend"] == "pallas" and not made.samplers
    assert (made.compiled["decode_nccl_calls"], made.compiled["decode_cuda_graphs"]) == (0, 1)
    assert made.compiled["decode_launches_outside_graphs"] == 3  # Zeros, the norm and a scatter: too few for a graph.
    embedding_bytes = 128_256 * 4096  # On each of two devices, in 16 bits.
    assert embedding_bytes < made.plan["weights_bytes_per_device"] < 2 * embedding_bytes


@pytest.mark.release
def test_processed_logprobs_keep_the_vocabulary_split_and_the_step_in_cuda_graphs(tmp_path):
    made = compile_case(tmp_path, {}, 1, "--gpu h100 -tp 2 --logprobs-mode processed_logprobs")
    assert made.compiled["decode_nccl_calls"] == made.compiled["decode_launches_outside_graphs"] == 0
    assert made.samplers and not any("all-gather" in text for text in made.samplers)
