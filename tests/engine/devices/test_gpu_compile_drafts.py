"""A speculative step, compiled by `jaxserve plan --compile` for GPUs that are not there."""

import json
import math
import re

import pytest

from tests.support.checkpoints import CHECKPOINTS, copy, edit_json
from tests.support.gpu_compile import MARKS, compile_plan

pytestmark = MARKS

HEAD = "eagle3-llama-3.1-8b-shape"
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "head_dim": 64, "tie_word_embeddings": True}
# The target's layers, its drafter, and the flags.
CASES = {
    "eagle3-1-h100": (3, HEAD, "--gpu h100"),
    "eagle3-1-h100-all-layers": (32, HEAD, "--gpu h100"),
    "eagle3-2-h100": (3, HEAD, "--gpu h100 -tp 2"),
    "draft-model-1-a100": (3, LLAMA_1B, "--gpu a100-80gb"),
    "hybrid-draft-model-1-h100": (3, "qwen3.5-0.8b-shape", "--gpu h100"),
}
PAGES = 22_222


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.release] * (name != "eagle3-1-h100")) for name in CASES],
)
def case(request, tmp_path_factory):
    num_layers, draft, flags = CASES[request.param]
    model = copy("llama-3.1-8b-shape", tmp_path_factory.mktemp("compiled"))
    edit_json(model / "config.json", {"num_hidden_layers": num_layers})
    if draft == LLAMA_1B:
        draft_folder = copy("llama-3.1-8b-shape", tmp_path_factory.mktemp("draft"))
        edit_json(draft_folder / "config.json", LLAMA_1B | {"num_hidden_layers": 2})
    else:
        draft_folder = CHECKPOINTS / draft
    if "hybrid" in request.param:
        edit_json(model / "config.json", {"vocab_size": 248320})
    settings = json.dumps({"model": str(draft_folder), "num_speculative_tokens": 3}, separators=(",", ":"))
    made = compile_plan(model, f"{flags} --num-gpu-blocks-override={PAGES} --speculative-config {settings}")
    dumps = model.with_name("xla")
    made.fills = [path.read_text() for path in dumps.glob("**/*_fill*after_optimizations.txt")]
    made.drafts = [path.read_text() for path in dumps.glob("**/*_draft*after_optimizations.txt")]
    made.is_eagle = draft == HEAD
    assert len(made.fills) == 1 and len(made.drafts) == 2
    return made


def test_checking_sampling_and_drafting_never_wait_for_the_host(case):
    if case.plan["devices"] == 1:
        assert (case.compiled["decode_cuda_graphs"], case.compiled["decode_launches_outside_graphs"]) == (3, 0)
    assert case.compiled["decode_nccl_calls"] == 0 and len(case.decode_launches) == 3
    assert not re.search(r"k(Host|Outfeed|Infeed|Send|Recv|DeviceToHost)", "".join(case.decode_launches))
    assert not re.search(r" all-gather(-start)?\(", "".join(case.drafts + case.fills))


def test_the_kernels_for_rows_with_drafts_spill_nothing(case):
    assert case.compiled["attention_backend"] == "pallas"
    assert set(re.findall(r"(\d+) bytes spill", "".join(case.ptxas))) == {"0"}


def test_the_draft_loop_copies_no_weight_and_no_cache(case):
    for text in case.drafts + case.fills:
        copies = re.findall(r"= \w+\[([\d,]+)\]\S* copy\(", text)
        assert not [shape for shape in copies if shape.startswith(f"{PAGES + 1},")]
    for text in case.drafts:
        copies = re.findall(r"= (?:bf16|f32)\[([\d,]+)\]\S* copy\(", text)
        assert max((math.prod(map(int, shape.split(","))) for shape in copies), default=0) < 2**25


def test_a_head_that_only_keeps_up_runs_two_matmuls_and_no_attention(case):
    [fill] = case.fills
    assert ("mosaic_gpu" in fill) == (not case.is_eagle)
    assert not case.is_eagle or fill.count('custom_call_target="__cublas') == 2


def test_the_estimate_of_working_memory_is_close_to_the_compilers(case):
    working = case.plan["working_bytes_per_device"]
    assert case.estimate["working_bytes_per_device"] == pytest.approx(working, rel=0.25)
