"""The two deployments that quantisation and adapters are for, with their own command lines on tiny checkpoints."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxserve import InvalidRequestError, ModelNotFoundError, NotAllowedError
from jaxserve_client.replies import join
from tests.support.checkpoints import CHECKPOINTS, copy, expected
from tests.support.servers import SLOW_STEPS, Server, jaxserve, reserved_port, until

GPTQ = CHECKPOINTS / "mistral-tiny-gptq"
CASES = {
    "mistral": expected("mistral-tiny-gptq")["cases"],
    "tuned-model": expected("mistral-tiny-lora-qv", "-gptq")["cases"],
    "all": expected("mistral-tiny-lora-all", "-gptq")["cases"],
}
NOTES_COMPILES = f"""{SLOW_STEPS}
    import jax, pathlib
    def note(event, seconds, **_):
        with pathlib.Path(__file__).with_name("compiles").open("a") as file: file.write(event * ("compile" in event))
    jax.monitoring.register_event_duration_secs_listener(note)
"""


def ask(server, name, prompt=0, like=None):
    case = CASES[like or name][prompt]
    reply = server.client.generate(case["prompt_token_ids"], model=name, temperature=0, max_tokens=24)
    assert reply.token_ids == case["token_ids"], name
    return reply


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Two hosts with a stage each, and one slot, so that adapters are swapped on both. Only rank 0 has the files."""
    folder = tmp_path_factory.mktemp("tuned")
    for kind in ("qv", "all"):
        copy(f"mistral-tiny-lora-{kind}", folder / "adapters")
    flags = f"-pp 2 --nnodes 2 --master-port {reserved_port()} --enable-lora --max-loras 1".split()
    flags.append("--served-model-name=mistral")
    given = f"--lora-folder {folder}/adapters --lora-modules tuned-model={folder}/adapters/mistral-tiny-lora-qv".split()
    with (
        Server(folder / "1", GPTQ, *flags, "--node-rank=1") as follower,
        Server(folder / "0", GPTQ, *flags, *given, engine_code=NOTES_COMPILES) as server,
    ):
        server.folder, server.follower = folder / "adapters", follower
        server.ready().client.load_adapter("all", "mistral-tiny-lora-all")
        yield server


@pytest.mark.slow
def test_more_adapters_than_slots_are_swapped_beside_the_base_with_no_compile(tuned):
    compiles = (tuned.folder.parent / "0" / "compiles").read_text()
    with ThreadPoolExecutor(9) as threads:
        list(threads.map(lambda asked: ask(tuned, *asked), [(name, prompt) for prompt in range(3) for name in CASES]))
    assert compiles and (tuned.folder.parent / "0" / "compiles").read_text() == compiles


@pytest.mark.slow
def test_the_base_passes_a_request_that_waits_for_the_adapters_slot(tuned):
    holder = tuned.client.stream([1], model="all", max_tokens=250, ignore_eos=True)
    next(holder)
    with ThreadPoolExecutor() as threads:
        waiter = threads.submit(ask, tuned, "tuned-model")
        until(lambda: tuned.metrics()["vllm:num_requests_waiting"])
        ask(tuned, "mistral")
        assert tuned.metrics()["vllm:num_requests_waiting"] == 1
        holder.close()
        waiter.result()


@pytest.mark.slow
def test_every_interface_lists_and_takes_them(tuned):
    cards = {card.id: card.parent for card in tuned.openai.models.list()}
    assert cards == {"mistral": None, "tuned-model": "mistral", "all": "mistral"}
    assert tuned.client.model_info().adapters == ["tuned-model", "all"]
    case, extra = CASES["all"][0], {"return_token_ids": True}
    asked = {"prompt": case["prompt_token_ids"], "temperature": 0, "max_tokens": 24, "extra_body": extra}
    reply = tuned.openai.completions.create(model="all", **asked)
    assert reply.model == "all" and reply.choices[0].token_ids == case["token_ids"]
    chat = jaxserve("chat", "Hello", "--server", tuned.address, "--model=all", "--temperature=0", "--max-tokens=9")
    wanted = tuned.client.generate([{"role": "user", "content": "Hello"}], model="all", temperature=0, max_tokens=9)
    assert chat.stdout.strip() == wanted.text.strip()


@pytest.mark.slow
def test_a_name_that_is_loaded_again_shares_no_page_with_what_it_was(tuned):
    body = {"lora_name": "x", "lora_path": str(copy("mistral-tiny-lora-qv", tuned.folder / "new"))}
    assert tuned.http("POST", "/v1/load_lora_adapter", body)[0] == 200
    ask(tuned, "x", 2, like="tuned-model")
    assert ask(tuned, "x", 2, like="tuned-model").usage.cached_tokens > 0
    assert tuned.http("POST", "/v1/load_lora_adapter", body)[0] == 400
    tuned.client.load_adapter("x", "mistral-tiny-lora-all", replace=True)
    ask(tuned, "x", 2, like="all")
    assert [tuned.http("POST", "/v1/unload_lora_adapter", {"lora_name": "x"})[0] for _ in range(2)] == [200, 404]
    with pytest.raises(ModelNotFoundError):
        ask(tuned, "x", like="all")


@pytest.mark.slow
def test_adapters_come_only_from_the_operators_folder(tuned):
    outside = CHECKPOINTS / "mistral-tiny-lora-qv"
    (tuned.folder / "link").symlink_to(outside)
    for path in (outside, os.path.relpath(outside, tuned.folder), "link", "/absent"):
        with pytest.raises(InvalidRequestError, match="leads out of"):
            tuned.client.load_adapter("y", path)
    for name, path, words in [
        ("y", "absent", "no adapter_config"),
        ("mistral", "a", "the model"),
        ("a\nb", "a", "printable"),
        ("y", "a\0", "must be a folder"),
        ("y", "a" * 5000, "can be opened"),
    ]:
        with pytest.raises(InvalidRequestError, match=words):
            tuned.client.load_adapter(name, path)


@pytest.mark.slow
def test_a_stream_keeps_its_adapter_through_an_unload_the_loss_of_its_files_and_an_engine_crash(tuned):
    case = CASES["all"][0]
    stream = tuned.client.stream(case["prompt_token_ids"], model="all", temperature=0, max_tokens=24)
    first = next(stream)
    os.kill(tuned.follower.engine_pid, signal.SIGKILL)
    until(lambda: tuned.get("/ready")[0] == 503)
    [labels] = [sample.labels for sample in tuned.samples() if sample.name == "vllm:lora_requests_info"]
    assert (labels["max_lora"], labels["running_lora_adapters"]) == ("1", "all")
    tuned.client.unload_adapter("all")
    moved = tuned.folder.rename(tuned.folder.with_name("moved"))
    assert join([first, *stream]).token_ids == case["token_ids"]
    ask(tuned, "tuned-model")

    moved.rename(tuned.folder)  # The other tests share this server.
    tuned.client.load_adapter("all", "mistral-tiny-lora-all")


def test_loading_is_off_unless_the_operator_turns_it_on(server):
    with pytest.raises(NotAllowedError, match="--lora-folder"):
        server.client.load_adapter("a", CHECKPOINTS / "mistral-tiny-lora-qv")
    assert server.http("POST", "/v1/unload_lora_adapter", {"lora_name": "a"})[0] == 403


@pytest.mark.slow
def test_the_line_for_four_v100s_serves_adapters_and_the_base_in_one_batch(serve):
    line = f"""--tensor-parallel-size 4 --worker-use-ray --model {GPTQ} --served-model-name mistral --dtype float16
        --tokenizer {GPTQ} --enable-lora --lora-modules tuned-model={CHECKPOINTS}/mistral-tiny-lora-qv
        all={CHECKPOINTS}/mistral-tiny-lora-all -q gptq"""
    server = serve(GPTQ, *line.split()).ready()

    def errors(name):
        case = CASES[name][1]
        reply = server.client.generate(
            case["prompt_token_ids"], model=name, max_tokens=60, prompt_logprobs=0, ignore_eos=True
        )
        return [
            abs(ours.logprob - theirs)
            for ours, theirs in zip(reply.prompt_logprobs[1:], case["prompt_logprobs"][1:], strict=True)
        ]

    with ThreadPoolExecutor() as threads:
        assert max(map(max, threads.map(errors, CASES))) < 0.08
    assert server.metrics()["jaxserve:engine_turns_total"] < 2 * 60, "one after the other would take 3 x 60 steps"


@pytest.mark.slow
def test_the_line_for_four_a100s_serves(serve):
    name = "llama3-tiny-w8a8"
    server = serve(
        name, "--model", CHECKPOINTS / name, "--pipeline-parallel-size", 4, "--gpu-memory-utilization", 0.9
    ).ready()
    for case in expected(name, "-weight-only")["cases"]:
        assert server.client.generate(case["prompt"], temperature=0, max_tokens=24).token_ids == case["token_ids"]
