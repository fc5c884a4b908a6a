"""The CPU overlay's two pods, with their own command, environment and probes, on a network of their own."""

import json
import os

import pytest
import yaml

from tests.support.checkpoints import CHECKPOINTS, expected
from tests.support.kubernetes import MANIFESTS, SECRETS, needs, pods_of, render
from tests.support.pods import Node
from tests.support.servers import SMALL, until

pytestmark = [
    pytest.mark.slow,
    needs("kustomize", "ip", "unshare", "nsenter"),
    pytest.mark.skipif(os.geteuid() != 0, reason="makes network namespaces"),
]

CASE = expected("llama3-tiny")["cases"][0]


def tiny_pods(folder):
    """As a user would change it: a kustomization that adds flags. The last of two equal flags counts."""
    flags = {"model": CHECKPOINTS / "llama3-tiny", "max-model-len": 512, "step-timeout": 5, **SMALL}
    path = "/spec/template/spec/containers/0/args/-"
    patch = [{"op": "add", "path": path, "value": f"--{name}={value}"} for name, value in flags.items()]
    changes = [{"target": {"kind": "StatefulSet"}, "patch": yaml.safe_dump(patch)}]
    overlay = os.path.relpath(MANIFESTS / "overlays" / "cpu", folder)
    (folder / "kustomization.yaml").write_text(yaml.safe_dump({"resources": [overlay], "patches": changes}))
    return pods_of(render(folder))


def stream(pod):
    asked = {"prompt": CASE["prompt"], "max_tokens": 400, "temperature": 0, "ignore_eos": True, "stream": True}
    connection = pod.node.connect(pod.address, 8000, timeout=60)
    key = {"Authorization": f"Bearer {SECRETS['api-key']}"}
    connection.request("POST", "/v1/completions", json.dumps(asked | {"return_token_ids": True}), key)
    with connection.getresponse() as response:
        for line in response:
            if line.startswith(b"data: {"):
                yield from json.loads(line[6:])["choices"][0]["token_ids"]
    connection.close()


def test_two_pods_serve_and_outlive_the_loss_of_pod_1_and_a_cut_link(tmp_path):
    manifests, node = tiny_pods(tmp_path), Node(tmp_path)
    try:
        second = node.start(manifests[1])  # Pod 0 has no name yet.
        first = node.start(manifests[0])
        until(lambda: all(pod.passes("readinessProbe") for pod in (first, second)) or "error" in first.log, 300)
        whole = list(stream(first))
        assert whole[:24] == CASE["token_ids"] and len(whole) == 400

        tokens = stream(first)
        begun = next(tokens)
        second.close()
        second = node.start(manifests[1])
        assert [begun, *tokens] == whole
        assert "lost host 1, whose link was silent" in first.log

        tokens, losses = stream(first), first.log.count("starting another engine")
        begun = next(tokens)
        for pod in (first, second):
            pod.plug(False)
        until(lambda: not any(pod.passes("readinessProbe") for pod in (first, second)))
        until(lambda: "waiting for host 0" in second.log and first.log.count("starting another engine") > losses)
        for pod in (first, second):
            pod.plug(True)
        assert [begun, *tokens] == whole
        assert first.passes("readinessProbe") and second.passes("readinessProbe")

        for pod in (first, second):
            pod.stop_probing()
            assert pod.failed_liveness == 0 and pod.process.poll() is None
        for pod in (first, second):
            pod.process.terminate()
        assert [pod.process.wait(60) for pod in (first, second)] == [0, 0]
    finally:
        node.close()
        print(*(pod.log for pod in node.pods), sep="\n----\n")
