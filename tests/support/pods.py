"""Runs rendered pods in network namespaces, on a bridge that joins them to nothing else. Needs root."""

import ctypes
import http.client
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.kubernetes import command_and_environment, full_name
from tests.support.servers import until


class Sandbox:
    """A set of Linux namespaces, which end with the process that holds them."""

    def __init__(self, setup="true"):
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-ec", f"ip link set lo up; {setup}; echo; exec cat"]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.holder.stdout.readline()
        self.enter = ["nsenter", f"--target={self.holder.pid}", "--net", "--uts", "--mount"]

    def run(self, script):
        subprocess.run([*self.enter, "sh", "-ec", script], check=True)

    def close(self):
        self.holder.communicate()


class Node(Sandbox):
    """A stand-in for a Kubernetes node: a bridge, and a hosts file in place of cluster DNS."""

    def __init__(self, folder):
        super().__init__("ip link add br0 type bridge; ip address add 10.77.0.1/24 dev br0; ip link set br0 up")
        self.folder = folder
        self.pods = []
        (folder / "hosts").write_text("127.0.0.1 localhost\n")

    def start(self, manifest):
        """Starts a pod at a new address, as a cluster does, and points its host name there."""
        address = f"10.77.0.{len(self.pods) + 10}"
        name = full_name(manifest)
        hosts = self.folder / "hosts"
        others = [line for line in hosts.read_text().splitlines() if name not in line]
        hosts.write_text("\n".join([*others, f"{address} {name}", ""]))
        self.pods.append(Pod(self, manifest, address))
        return self.pods[-1]

    def connect(self, address, port, timeout):
        def inside():
            with open(f"/proc/{self.holder.pid}/ns/net") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            connection = http.client.HTTPConnection(address, port, timeout=timeout)
            connection.connect()
            return connection

        with ThreadPoolExecutor(1) as thread:  # Only that thread moves, and its socket stays where it was made.
            return thread.submit(inside).result()

    def close(self):
        for pod in self.pods:
            pod.close()
        super().close()


class Pod(Sandbox):
    """One running pod, whose liveness probe is polled as a kubelet would."""

    def __init__(self, node, manifest, address):
        name = manifest["metadata"]["name"]
        [self.container] = manifest["spec"]["containers"]
        super().__init__(f"mount --bind {node.folder / 'hosts'} /etc/hosts; hostname {name}")
        self.node = node
        self.address = address
        self.cable = f"veth{len(node.pods)}"
        node.run(f"ip link add {self.cable} type veth peer name eth0 netns {self.holder.pid}")
        self.plug(True)
        self.run(f"ip address add {address}/24 dev eth0; ip link set eth0 up")

        command, environment = command_and_environment(manifest)
        volumes = {each["mountPath"]: node.folder / name / each["name"] for each in self.container["volumeMounts"]}
        for folder in volumes.values():
            folder.mkdir(parents=True, exist_ok=True)
        environment = {key: str(volumes.get(value, value)) for key, value in environment.items()}
        environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self._log = node.folder / f"{address}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen([*self.enter, *command], env=environment, stdout=log, stderr=log)
        until(lambda: self.passes("startupProbe") or self.process.poll() is not None)
        self.failed_liveness = 0
        self._closing = threading.Event()
        self._kubelet = threading.Thread(target=self._probe_liveness)
        self._kubelet.start()

    @property
    def log(self):
        return self._log.read_text()

    def plug(self, plugged):
        """Connects or cuts the pod's link. Cut, it drops packets silently, but its own node's probes get through."""
        self.node.run(f"ip link set {self.cable} master br0 up")
        self.node.run(f"ip link set {self.cable} type bridge_slave isolated {'off' if plugged else 'on'}")

    def passes(self, probe):
        get, timeout = self.container[probe]["httpGet"], self.container[probe]["timeoutSeconds"]
        port = next(each["containerPort"] for each in self.container["ports"] if each["name"] == get["port"])
        try:
            connection = self.node.connect(self.address, port, timeout)
            connection.request("GET", get["path"])
            status = connection.getresponse().status
            connection.close()
        except OSError:
            return False
        return 200 <= status < 400

    def _probe_liveness(self):
        while not self._closing.wait(0.5):
            self.failed_liveness += not self.passes("livenessProbe")

    def stop_probing(self):
        self._closing.set()
        self._kubelet.join()

    def close(self):
        if self.holder.poll() is None:
            self.stop_probing()
            self.node.run(
                f"ip link delete {self.cable}"
            )  # First, so that the pod vanishes silently, as a failed node does.
            self.process.kill()
            self.process.wait()
            super().close()
