"""The few calls that we make to NVIDIA's driver. cuda-bindings frees the GIL for each of them."""

from typing import Any

from cuda.bindings import driver

_SUCCESS = driver.CUresult.CUDA_SUCCESS
_ATTRIBUTES = driver.CUdevice_attribute
_UNTIMED, _SLEEPING = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING, driver.CUevent_flags.CU_EVENT_BLOCKING_SYNC


class CudaError(RuntimeError):
    pass


def _call(function: Any, *arguments: object) -> list[Any]:
    status, *results = function(*arguments)
    if status != _SUCCESS:
        raise CudaError(f"{function.__name__} failed with {status.name}")
    return list(results)


class Card:
    """One device's primary context, which onnxruntime uses too."""

    def __init__(self, index: int) -> None:
        _call(driver.cuInit, 0)
        (count,) = _call(driver.cuDeviceGetCount)
        if index >= count:
            raise CudaError(f"this machine has {count} CUDA devices")
        (device,) = _call(driver.cuDeviceGet, index)
        (name,) = _call(driver.cuDeviceGetName, 256, device)
        (major,) = _call(driver.cuDeviceGetAttribute, _ATTRIBUTES.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        (minor,) = _call(driver.cuDeviceGetAttribute, _ATTRIBUTES.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        self.index = index
        self.name: str = name.partition(b"\0")[0].decode()
        self.capability: tuple[int, int] = major, minor
        (self._context,) = _call(driver.cuDevicePrimaryCtxRetain, device)

    def activate(self) -> None:
        """A thread must call this before it allocates, or uses a stream."""
        _call(driver.cuCtxSetCurrent, self._context)

    def memory(self) -> tuple[int, int]:
        """The bytes that all processes together are using, and the card's total."""
        self.activate()
        free, total = _call(driver.cuMemGetInfo)
        return total - free, total

    def responds(self) -> bool:
        """A fatal error sticks to the context, and comes back from every later call."""
        try:
            self.memory()
        except CudaError:
            return False
        return True

    def allocate(self, size: int) -> int:
        return int(_call(driver.cuMemAlloc, size)[0])

    def free(self, address: int) -> None:
        """It waits for all the work that is queued on the card.

        The collector calls it too, so it leaves the thread's context as it was, and says nothing of a dead card.
        """
        if driver.cuCtxPushCurrent(self._context)[0] == _SUCCESS:
            driver.cuMemFree(address)
            driver.cuCtxPopCurrent()

    def allocate_pinned(self, size: int) -> int:
        return int(_call(driver.cuMemAllocHost, size)[0])


class Stream:
    """A queue of work on the card. Only `wait_for` orders it with another of ours. Its users must take turns."""

    def __init__(self, ordered_with_default: bool = False) -> None:
        flags = driver.CUstream_flags
        (self._stream,) = _call(
            driver.cuStreamCreate, flags.CU_STREAM_DEFAULT if ordered_with_default else flags.CU_STREAM_NON_BLOCKING
        )
        (self._event,) = _call(driver.cuEventCreate, _UNTIMED)
        (self._sleeping_event,) = _call(driver.cuEventCreate, _UNTIMED | _SLEEPING)
        self.handle = int(self._stream)

    def upload(self, to: int, source: int, size: int) -> None:
        _call(driver.cuMemcpyHtoDAsync, to, source, size, self._stream)

    def download(self, to: int, source: int, size: int) -> None:
        _call(driver.cuMemcpyDtoHAsync, to, source, size, self._stream)

    def wait_for(self, other: "Stream") -> None:
        """What is queued here from now on runs after all that `other` has queued so far. The host does not wait."""
        _call(driver.cuEventRecord, self._event, other._stream)
        _call(driver.cuStreamWaitEvent, self._stream, self._event, 0)

    def synchronize(self, sleep: bool) -> None:
        """The host waits for all that is queued here. Unless it may `sleep`, it spins, which notices the end sooner."""
        event = self._sleeping_event if sleep else self._event
        _call(driver.cuEventRecord, event, self._stream)
        _call(driver.cuEventSynchronize, event)
