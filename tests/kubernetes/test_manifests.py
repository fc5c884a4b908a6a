"""Every overlay, before a real API server and before `plan`; and the image's command line."""

import contextlib
import json
import re
import subprocess

import pytest
import trustme
import yaml

from jaxserve.cli import main, serve
from jaxserve.cli.flags import config_from
from jaxserve.errors import StartupError
from jaxserve.planning.host_memory import check_host_cache_fits
from tests.support.checkpoints import CHECKPOINTS
from tests.support.kubernetes import (
    MANIFESTS,
    OVERLAYS,
    command_and_environment,
    full_name,
    needs,
    of_kind,
    pods_of,
    render,
)
from tests.support.servers import reserved_port, until

FOLDERS = [*(f"overlays/{name}" for name in OVERLAYS), "replicas"]


def config_of(words, monkeypatch):
    configs = []
    monkeypatch.setattr(serve, "run", lambda arguments: configs.append(config_from(arguments)) or 0)
    assert main.run(words[words.index("serve") :]) == 0
    return configs[0]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    store, peers, port = (reserved_port() for _ in range(3))
    trustme.CA().private_key_pem.write_to_path(key := folder / "key.pem")
    (folder / "tokens").write_text("token,admin,admin,system:masters\n")
    etcd = f"""etcd --data-dir={folder}/etcd --listen-peer-urls=http://127.0.0.1:{peers} --unsafe-no-fsync
        --listen-client-urls=http://127.0.0.1:{store} --advertise-client-urls=http://127.0.0.1:{store}"""
    api = f"""kube-apiserver --etcd-servers=http://127.0.0.1:{store} --cert-dir={folder} --secure-port={port}
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --token-auth-file={folder}/tokens --service-cluster-ip-range=10.96.0.0/16 --service-account-issuer=test
        --service-account-key-file={key} --service-account-signing-key-file={key}"""
    client = f"""kubectl --kubeconfig=/dev/null --cache-dir={folder}/cache --server=https://127.0.0.1:{port}
        --token=token --insecure-skip-tls-verify"""

    def run(line, objects=()):
        text = yaml.safe_dump_all(objects)
        return subprocess.run([*client.split(), *line.split()], input=text, capture_output=True, text=True)

    with contextlib.ExitStack() as stack, (folder / "log").open("w") as log:
        for command in (etcd, api):
            process = stack.enter_context(subprocess.Popen(command.split(), stdout=log, stderr=log))
            stack.callback(process.kill)
        until(lambda: process.poll() is not None or run("get --raw=/readyz").returncode == 0, 200)
        assert process.poll() is None, (folder / "log").read_text()[-2000:]
        for level in ("restricted", "privileged"):
            label = f"label namespace {level} pod-security.kubernetes.io/enforce={level}"
            for line in (f"create namespace {level}", label, f"create serviceaccount default --namespace={level}"):
                assert run(line).returncode == 0
        yield lambda objects, space: run(f"apply --dry-run=server --validate=strict -n {space} -f -", objects)


@pytest.mark.slow
@needs("kustomize", "kubectl", "kube-apiserver", "etcd")
@pytest.mark.parametrize("folder", FOLDERS)
def test_a_real_api_server_accepts_the_objects_and_their_pods(kubectl, folder):
    """All pass the strictest Pod Security level, but for the one that needs IPC_LOCK."""
    objects, level = render(MANIFESTS / folder), "privileged" if "405b" in folder else "restricted"
    objects += pods_of(objects, level)
    done = kubectl(objects, level)
    assert (done.returncode, done.stderr, done.stdout.count("created")) == (0, "", len(objects))
    objects[-1]["spec"]["containers"][0]["volumeMounts"][0]["name"] = "misspelt"
    assert "misspelt" in kubectl(objects[-1:], level).stderr


@needs("kustomize")
@pytest.mark.parametrize("folder", FOLDERS)
def test_the_flags_the_pods_and_the_services_agree(folder, monkeypatch):
    objects = render(MANIFESTS / folder)
    pods, groups = pods_of(objects), of_kind(objects, "StatefulSet")

    def selected(labels):
        return [pod["metadata"]["name"] for pod in pods if labels.items() <= pod["metadata"]["labels"].items()]

    services = {each["metadata"]["name"]: each["spec"] for each in of_kind(objects, "Service")}
    assert selected(services["jaxserve"]["selector"]) == [f"{group['metadata']['name']}-0" for group in groups]
    [budget] = of_kind(objects, "PodDisruptionBudget")
    assert len(selected(budget["spec"]["selector"]["matchLabels"])) == len(pods)
    for group, policy in zip(groups, of_kind(objects, "NetworkPolicy"), strict=True):
        own, headless = pods_of([group]), services[group["spec"]["serviceName"]]
        within, outside = policy["spec"]["ingress"]
        selectors = (
            policy["spec"]["podSelector"],
            within["from"][0]["podSelector"],
            {"matchLabels": headless["selector"]},
        )
        assert all(selected(each["matchLabels"]) == [pod["metadata"]["name"] for pod in own] for each in selectors)
        assert "ports" not in within and headless["publishNotReadyAddresses"]
        assert (group["spec"].get("updateStrategy") == {"type": "OnDelete"}) == (len(own) > 1)
        for rank, pod in enumerate(own):
            config, [container] = config_of(command_and_environment(pod)[0], monkeypatch), pod["spec"]["containers"]
            assert (config.node_rank, config.nnodes) == (rank, len(own))
            assert config.master_addr == (full_name(own[0]) if own[1:] else "127.0.0.1")
            assert [each["port"] for each in outside["ports"]] == [config.port, config.grpc_port]
            gpus = container["resources"]["limits"].get("nvidia.com/gpu")
            assert gpus == (config.devices_of_all_replicas if config.device == "cuda" else None)
            pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
            assert pod["spec"]["terminationGracePeriodSeconds"] > pause + config.shutdown_timeout


@needs("kustomize")
@pytest.mark.parametrize(
    ("overlay", "gpu"),
    [
        ("8b-1xh20", "h20"),
        ("8b-2xh100", "h100"),
        ("8b-8xh100", "h100"),
        ("70b-4xa100", "a100-80gb"),
        ("405b-2x8xh20", "h20"),
    ],
)
def test_plan_takes_each_overlays_flags_and_finds_room_for_the_whole_context(overlay, gpu, capsys, monkeypatch):
    words = command_and_environment(pods_of(render(MANIFESTS / "overlays" / overlay))[-1])[0]
    shape = CHECKPOINTS / f"llama-3.1-{overlay.partition('-')[0]}-shape"
    assert main.run(["plan", *words[words.index("serve") + 1 :], f"--model={shape}", "--gpu", gpu, "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["max_model_len"] == 131072
    # A host cache that is smaller than the GPUs' pools would hold little that they do not.
    cache_bytes = config_of(words, monkeypatch).kv_offloading_size * 2**30
    assert cache_bytes > plan["devices"] * plan["kv_cache_bytes_per_device"]


@needs("kustomize")
@pytest.mark.parametrize("overlay", OVERLAYS)
def test_each_pods_memory_passes_the_servers_own_check_of_its_host_cache(overlay, tmp_path, monkeypatch):
    pod = pods_of(render(MANIFESTS / "overlays" / overlay))[0]
    config = config_of(command_and_environment(pod)[0], monkeypatch)
    resources = pod["spec"]["containers"][0]["resources"]
    assert resources["requests"]["memory"] == resources["limits"]["memory"]
    limit = int(resources["limits"]["memory"].removesuffix("Gi")) * 2**30
    files = {"proc/meminfo": f"MemAvailable: {2**32} kB", "proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": limit}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert config.host_cache_bytes
    check_host_cache_fits(config, tmp_path)
    (tmp_path / "sys/fs/cgroup/memory.max").write_text(str(config.host_cache_bytes))
    with pytest.raises(StartupError, match="this container is limited"):
        check_host_cache_fits(config, tmp_path)


@pytest.mark.parametrize(
    "arguments", ["--model m --port 8001 --swap-space 4", "m --host 0.0.0.0 --port 8001 --trust-remote-code"]
)
def test_the_image_takes_vllms_arguments_and_listens_on_every_interface(arguments, monkeypatch):
    entrypoint = json.loads(re.search(r"^ENTRYPOINT (.*)", (MANIFESTS.parents[1] / "Dockerfile").read_text(), re.M)[1])
    config = config_of(entrypoint + arguments.split(), monkeypatch)
    assert (config.model, config.host, config.port) == ("m", "0.0.0.0", 8001)
