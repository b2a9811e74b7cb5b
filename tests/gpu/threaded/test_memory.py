import numpy as np
import pytest
from cuda.core import DeviceMemoryResource, DeviceMemoryResourceOptions, LegacyPinnedMemoryResource
from gpu_helpers import MIB, download

# It holds the context, which cuda.core would otherwise make anew for each test's copies.
pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.parametrize("size", [1, 4096, 3 * MIB])
def test_fill_reaches_every_byte(device, size, thread_index):
    stream = device.create_stream()
    buffer = device.allocate(size, stream=stream)
    buffer.fill(thread_index + 1, stream=stream)
    assert (download(buffer, stream, np.uint8) == thread_index + 1).all()
    buffer.close(stream)


def test_pinned_memory_round_trips_through_the_device(device, thread_index):
    stream = device.create_stream()
    pinned = LegacyPinnedMemoryResource().allocate(4096, stream=stream)
    sent = np.random.default_rng(thread_index).integers(0, 256, 4096, dtype=np.uint8)
    np.from_dlpack(pinned).view(np.uint8)[:] = sent
    buffer = device.allocate(4096, stream=stream)
    buffer.copy_from(pinned, stream=stream)
    assert np.array_equal(download(buffer, stream, np.uint8), sent)
    buffer.close(stream)
    pinned.close(stream)


def test_copy_between_unequal_buffers_is_refused(device):
    stream = device.create_stream()
    small, large = device.allocate(16, stream=stream), device.allocate(32, stream=stream)
    with pytest.raises(ValueError):
        small.copy_from(large, stream=stream)


def test_private_pool_counts_what_it_lends(device):
    stream = device.create_stream()
    pool = DeviceMemoryResource(device, DeviceMemoryResourceOptions(max_size=32 * MIB))
    buffer = pool.allocate(MIB, stream=stream)
    stream.sync()
    assert pool.attributes.used_mem_current == MIB
    buffer.close(stream)
    stream.sync()
    assert pool.attributes.used_mem_current == 0
    pool.close()
