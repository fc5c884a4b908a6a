"""Whether the host cache fits, on machines whose /proc and /sys the tests make up."""

import pytest

from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.planning.host_memory import check_host_cache_fits, container_limit

GIB = 2**30
V2 = "0::/pods/pod/container"
V1 = "5:cpu,cpuacct:/other\n4:memory:/pods/pod/container"


def machine(root, available_gib, membership="", limits=()):
    files = {"proc/meminfo": f"MemTotal: 999999999 kB\nMemAvailable:   {available_gib * 2**20} kB\n"}
    files["proc/self/cgroup"] = membership
    files |= {f"sys/fs/cgroup/{name}": f"{limit}\n" for name, limit in dict(limits).items()}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        (V2, {"pods/pod/container/memory.max": "max"}, None),
        (V2, {"pods/pod/container/memory.max": "max", "pods/pod/memory.max": 8 * GIB}, 8 * GIB),
        (V2, {"pods/pod/container/memory.max": 4 * GIB, "pods/memory.max": 8 * GIB}, 4 * GIB),
        ("0::/", {"memory.max": 4 * GIB}, 4 * GIB),
        (V1, {"memory/memory.limit_in_bytes": 4 * GIB}, 4 * GIB),  # Docker mounts the container's group as the root.
    ],
)
def test_the_lowest_limit_of_a_container_and_its_parents_counts(tmp_path, membership, limits, expected):
    assert container_limit(machine(tmp_path, 100, membership, limits)) == expected


@pytest.mark.parametrize(
    ("available", "limit", "settings", "largest", "words"),
    [
        (64, "max", {"device": "cpu"}, 63, "this machine has 64.0 GiB available"),
        (500, 100 * GIB, {"device": "cuda"}, 93, "this container is limited to 100.0 GiB"),
        (500, 100 * GIB, {"device": "cuda", "data_parallel_size": 8}, 51, "the server needs 48.5 GiB besides"),
        (100, "max", {"device": "cuda", "nnodes": 2, "tensor_parallel_size": 2}, 187, "takes 94.0 GiB of this host's"),
    ],
)
def test_a_size_that_does_not_fit_is_refused_with_the_largest_that_does(
    tmp_path, available, limit, settings, largest, words
):
    root = machine(tmp_path, available, "0::/", {"memory.max": limit})
    check_host_cache_fits(Config(kv_offloading_size=largest, **settings), root)
    with pytest.raises(StartupError, match=words) as refusal:
        check_host_cache_fits(Config(kv_offloading_size=largest + 1, **settings), root)
    assert refusal.value.fix.startswith(f"--kv-offloading-size {largest}, or ")
