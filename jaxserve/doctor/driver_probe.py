"""Asks the NVIDIA driver itself, with no NVML, about itself and the first N GPUs, and prints the answer as JSON.

It runs as a script, in a process of its own: a sick driver can hang or crash its caller, and holds memory for it.
"""

import ctypes
import json
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*


class _Refused(Exception):
    """Holds the name of the driver's error."""


class _Cuda:
    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")

    def call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            name = c_char_p()
            self._library.cuGetErrorName(status, byref(name))
            raise _Refused(name.value.decode() if name.value else f"error {status}")

    def ask(self, function: str, *arguments: Any) -> int:
        answer = c_int()
        self.call(function, byref(answer), *arguments)
        return answer.value


def _describe_gpu(cuda: _Cuda, index: int, count: int) -> dict[str, Any]:
    device, name = cuda.ask("cuDeviceGet", index), ctypes.create_string_buffer(256)
    context, free, total = c_void_p(), c_size_t(), c_size_t()
    cuda.call("cuDeviceGetName", name, len(name), device)
    cuda.call("cuDeviceTotalMem_v2", byref(total), device)
    peers = [cuda.ask("cuDeviceGet", other) for other in range(count) if other != index]
    gpu = {
        "name": name.value.decode(errors="replace"),
        "capability": [cuda.ask("cuDeviceGetAttribute", attribute, device) for attribute in (_MAJOR, _MINOR)],
        "memory": total.value,
        "reaches_peers": all(cuda.ask("cuDeviceCanAccessPeer", device, peer) for peer in peers),
    }
    try:  # What is free beside one context is what an engine can have.
        cuda.call("cuDevicePrimaryCtxRetain", byref(context), device)
        cuda.call("cuCtxSetCurrent", context)
        cuda.call("cuMemGetInfo_v2", byref(free), byref(total))
    except _Refused as error:
        gpu["error"] = str(error)
    return gpu | {"free": free.value}


def describe(wanted: int) -> dict[str, Any]:
    try:
        cuda = _Cuda()
    except OSError:
        return {"error": "libcuda.so.1 is not found"}
    driver: dict[str, Any] = {}
    try:
        version = cuda.ask("cuDriverGetVersion")
        driver["cuda"] = [version // 1000, version % 1000 // 10]
        cuda.call("cuInit", 0)
        count = min(cuda.ask("cuDeviceGetCount"), wanted)
        driver["gpus"] = [_describe_gpu(cuda, index, count) for index in range(count)]
    except _Refused as error:
        driver["error"] = str(error)
    return driver


if __name__ == "__main__":
    print(json.dumps(describe(int(sys.argv[1]))))
