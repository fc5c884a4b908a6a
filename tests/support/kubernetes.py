"""Renders the manifests, and turns a StatefulSet into the pods that its controller would make."""

import copy
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

MANIFESTS = Path(__file__).parents[2] / "configs" / "kubernetes"
OVERLAYS = sorted(path.name for path in (MANIFESTS / "overlays").iterdir())
SECRETS = {"api-key": "a-key", "cluster-secret": "a-secret"}


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {', '.join(programs)}")


def render(folder):
    done = subprocess.run(["kustomize", "build", folder], capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr, done.stderr
    return list(yaml.safe_load_all(done.stdout))


def of_kind(objects, kind):
    return [each for each in objects if each["kind"] == kind]


def pods_of(objects, namespace="default"):
    pods = []
    for group in of_kind(objects, "StatefulSet"):
        for ordinal in range(group["spec"]["replicas"]):
            name, pod = f"{group['metadata']['name']}-{ordinal}", copy.deepcopy(group["spec"]["template"])
            pod["metadata"] |= {"name": name, "namespace": namespace}
            pod["metadata"]["labels"]["apps.kubernetes.io/pod-index"] = str(ordinal)
            pod["spec"] |= {"hostname": name, "subdomain": group["spec"]["serviceName"]}
            for claim in (each["metadata"]["name"] for each in group["spec"]["volumeClaimTemplates"]):
                pod["spec"]["volumes"].append(
                    {"name": claim, "persistentVolumeClaim": {"claimName": f"{claim}-{name}"}}
                )
            pods.append({"apiVersion": "v1", "kind": "Pod", **pod})
    return pods


def full_name(pod):
    return f"{pod['spec']['hostname']}.{pod['spec']['subdomain']}.{pod['metadata']['namespace']}.svc.cluster.local"


def command_and_environment(pod):
    """Returns the pod's command and its variables, as the kubelet would resolve them."""
    [container] = pod["spec"]["containers"]
    environment = {}
    for variable in container["env"]:
        source = variable.get("valueFrom", {})
        if secret := source.get("secretKeyRef"):
            if secret["key"] in SECRETS or not secret.get("optional"):
                environment[variable["name"]] = SECRETS[secret["key"]]
        elif field := source.get("fieldRef"):
            name, label = re.fullmatch(r"metadata\.(\w+)(?:\['(.+)'\])?", field["fieldPath"]).groups()
            environment[variable["name"]] = pod["metadata"][name][label] if label else pod["metadata"][name]
        else:
            environment[variable["name"]] = variable["value"]
    words = container["command"] + container["args"]
    return [re.sub(r"\$\((\w+)\)", lambda found: environment[found[1]], word) for word in words], environment
