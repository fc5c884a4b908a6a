import jax
import numpy as np

from jaxserve.engine.runner.staging import StagingBuffers


def test_memory_is_used_again_only_once_no_view_and_no_device_array_refers_to_it():
    buffers = StagingBuffers()
    rows = buffers.take(4, 4096)
    address = rows.ctypes.data
    rows[:] = 7
    row = rows[1].data
    on_device = jax.device_put(rows.view(np.int32)).block_until_ready()
    del rows
    assert buffers.take(4, 4096).ctypes.data != address
    del row
    others = [buffers.take(4, 4096) for _ in range(3)]
    for other in others:
        other[:] = 0
    assert (np.array(on_device) == 0x07070707).all()

    addresses = {other.ctypes.data for other in others}
    del others, other
    assert buffers.take(4, 4096).ctypes.data in addresses
