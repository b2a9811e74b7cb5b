"""cuda.core releases the context when the last thread that used it ends, as a test's copies do."""

from cuda.bindings import driver
from provoking import checked


def test_uses_the_default_pool_and_keeps_no_context():
    checked(driver.cuInit(0))
    checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(0))))
    checked(driver.cuDeviceGetDefaultMemPool(0))
    checked(driver.cuCtxSetCurrent(driver.CUcontext(0)))
    checked(driver.cuDevicePrimaryCtxRelease(0))


def test_the_worker_has_made_none():
    _, _, is_active = driver.cuDevicePrimaryCtxGetState(0)
    assert not is_active
