"""Find the devices of this machine."""

import re
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from search_spaces.errors import InputError
from search_spaces.profiles import profiles

INSTALL_CUDA = 'run `pip install ".[cuda]"` in the gatetune checkout (".[cuda12]" for a CUDA 12 driver)'
INSTALL_OPENCL = "install your GPU's OpenCL driver, or PoCL for the CPU (`apt install pocl-opencl-icd`)"


@dataclass(frozen=True, kw_only=True)
class Device:
    api: str
    index: int
    name: str
    arch: str
    driver: str
    is_gpu: bool
    memory_bytes: int
    cache_bytes: int

    @property
    def address(self) -> str:
        return f"{self.api}:{self.index}"


@dataclass(frozen=True)
class Survey:
    """The devices found, and for each API that has none, why and what to do."""

    devices: list[Device]
    missing: dict[str, str]


def survey() -> Survey:
    found = Survey([], {})
    for api, find in (("cuda", _cuda_devices), ("opencl", _opencl_devices)):
        devices = find()
        if isinstance(devices, str):
            found.missing[api] = devices
        else:
            found.devices.extend(devices)
    return found


def find_device(asked: str | None) -> Device:
    """The device at an address or with a profile's name; by default the first GPU, else the first of any kind."""
    found = survey()
    if asked is None:
        matches = found.devices
    elif profile := profiles().get(asked.lower()):
        matches = [device for device in found.devices if profile.matches(device.name)]
    elif re.fullmatch(r"(cuda|opencl)(:\d+)?", asked.lower()):
        matches = [device for device in found.devices if asked.lower() in (device.address, device.api)]
    else:
        raise InputError(
            f"{asked!r} is no device; give cuda:N, opencl:N, adb:ID, ssh:HOST or a profile ({', '.join(profiles())})"
        )
    if matches:
        return min(matches, key=lambda device: not device.is_gpu)
    present = ", ".join(f"{device.address} ({device.name})" for device in found.devices) or "no device"
    hint = found.missing.get((asked or "opencl").lower().partition(":")[0], "choose one of those")
    raise InputError(f"{asked or 'a device'} was not found: this machine has {present}; {hint}")


def _cuda_devices() -> list[Device] | str:
    if find_spec("cupy") is None:
        return f"CuPy is not installed; {INSTALL_CUDA}"
    try:
        runtime = import_module("cupy").cuda.runtime
        cards = [runtime.getDeviceProperties(index) for index in range(runtime.getDeviceCount())]
        driver = _nvidia_driver() or f"CUDA {runtime.driverGetVersion()}"
    except (ImportError, RuntimeError, OSError) as error:
        return f"CUDA sees no card ({' '.join(str(error).split())[:120]}); install NVIDIA's driver"
    return [
        Device(
            api="cuda",
            index=index,
            name=card["name"].decode(errors="replace"),
            arch=f"sm_{card['major']}{card['minor']}",
            driver=driver,
            is_gpu=True,
            memory_bytes=card["totalGlobalMem"],
            cache_bytes=card["l2CacheSize"],
        )
        for index, card in enumerate(cards)
    ]


def _nvidia_driver() -> str:
    import pynvml

    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return ""


def opencl_handles() -> list[Any]:
    """PyOpenCL's devices, in the order of their addresses. A driver that is registered twice counts once."""
    import pyopencl as cl

    handles: dict[tuple[str, str, int], Any] = {}
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return []
    for platform in platforms:
        try:
            for index, device in enumerate(platform.get_devices()):
                handles.setdefault((platform.name, platform.version, index), device)
        except cl.Error:
            continue
    return list(handles.values())


def _opencl_devices() -> list[Device] | str:
    if find_spec("pyopencl") is None:
        return "PyOpenCL is not installed; run `pip install pyopencl`"
    import pyopencl as cl

    devices = [
        Device(
            api="opencl",
            index=index,
            name=handle.name.strip(),
            arch="opencl",
            driver=handle.driver_version.strip(),
            is_gpu=bool(handle.type & cl.device_type.GPU),
            memory_bytes=handle.global_mem_size,
            cache_bytes=handle.global_mem_cache_size,
        )
        for index, handle in enumerate(opencl_handles())
    ]
    return devices or f"OpenCL has no device; {INSTALL_OPENCL}"
