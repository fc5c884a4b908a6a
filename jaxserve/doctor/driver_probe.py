"""Queries the NVIDIA driver, without NVML, about itself and the first N GPUs, and prints the answer as JSON.

It runs as a script in a process of its own: a faulty driver can hang or crash its caller, and holds GPU memory for it.
"""

import ctypes
import json
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

_COMPUTE_CAPABILITY_MAJOR = 75  # These two are CU_DEVICE_ATTRIBUTE_* in cuda.h.
_COMPUTE_CAPABILITY_MINOR = 76


class _CudaError(Exception):
    """A call to the driver failed. The text is the driver's name for the error."""


class _Cuda:
    """Calls functions of the CUDA driver API, and raises `_CudaError` if they fail."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")

    def call(self, function: str, *arguments: Any) -> None:
        status = getattr(self._library, function)(*arguments)
        if status:
            name = c_char_p()
            self._library.cuGetErrorName(status, byref(name))
            raise _CudaError(name.value.decode() if name.value else f"error {status}")

    def get_int(self, function: str, *arguments: Any) -> int:
        """Calls a function that writes an int through its first argument, and returns that int."""
        result = c_int()
        self.call(function, byref(result), *arguments)
        return result.value


def _describe_gpu(cuda: _Cuda, index: int, mesh: range) -> dict[str, Any]:
    device = cuda.get_int("cuDeviceGet", index)
    name = ctypes.create_string_buffer(256)
    cuda.call("cuDeviceGetName", name, len(name), device)
    total_bytes = c_size_t()
    cuda.call("cuDeviceTotalMem_v2", byref(total_bytes), device)
    major = cuda.get_int("cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MAJOR, device)
    minor = cuda.get_int("cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MINOR, device)
    peers = [cuda.get_int("cuDeviceGet", other) for other in mesh if other != index]
    gpu = {
        "name": name.value.decode(errors="replace"),
        "capability": [major, minor],
        "total_bytes": total_bytes.value,
        "reaches_peers": all(cuda.get_int("cuDeviceCanAccessPeer", device, peer) for peer in peers),
    }

    # An engine can have the memory that is free beside one context.
    context = c_void_p()
    free_bytes = c_size_t()
    try:
        cuda.call("cuDevicePrimaryCtxRetain", byref(context), device)
        cuda.call("cuCtxSetCurrent", context)
        cuda.call("cuMemGetInfo_v2", byref(free_bytes), byref(total_bytes))
    except _CudaError as error:
        gpu["error"] = str(error)
    gpu["free_bytes"] = free_bytes.value
    return gpu


def describe_driver(max_gpus: int, mesh_size: int) -> dict[str, Any]:
    """Returns the fields of `machine.DriverInfo`. Each replica has a mesh of `mesh_size` GPUs."""
    try:
        cuda = _Cuda()
    except OSError:
        return {"installed": False, "error": "libcuda.so.1 is not found"}
    driver: dict[str, Any] = {}
    try:
        version = cuda.get_int("cuDriverGetVersion")  # 12080 is 12.8.
        driver["cuda"] = [version // 1000, version % 1000 // 10]
        cuda.call("cuInit", 0)
        num_gpus = min(cuda.get_int("cuDeviceGetCount"), max_gpus)
        meshes = [range(first, min(first + mesh_size, num_gpus)) for first in range(0, num_gpus, mesh_size)]
        driver["gpus"] = [_describe_gpu(cuda, index, mesh) for mesh in meshes for index in mesh]
    except _CudaError as error:
        driver["error"] = str(error)
    return driver


if __name__ == "__main__":
    print(json.dumps(describe_driver(int(sys.argv[1]), int(sys.argv[2]))))
