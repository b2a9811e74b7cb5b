"""Under plain pytest, the main thread keeps the context that a fixture has made current."""

import os
import threading
import time

import pytest
from cuda.bindings import driver
from provoking import checked

OWN = threading.local()


class Hold:
    """Holds the context until its thread ends, as cuda.core does, which needs a real driver."""

    def __init__(self):
        checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(0))))

    def __del__(self):
        driver.cuDevicePrimaryCtxRelease(0)


def is_active():
    time.sleep(0.2)  # a thread lets go of its context just after it has been joined
    return driver.cuDevicePrimaryCtxGetState(0)[2]


@pytest.fixture
def device():
    if "FAKE_STATE" in os.environ:
        OWN.hold = Hold()
    else:
        from cuda.core import Device

        Device().set_current()


def test_makes_none():
    checked(driver.cuInit(0))


def test_there_is_none():
    assert not is_active()


def test_makes_one_in_its_threads(device):
    assert is_active()


def test_it_is_still_there():
    assert is_active()
