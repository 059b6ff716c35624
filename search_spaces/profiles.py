"""Known devices, by the short names that users type."""

import re
from dataclasses import dataclass, replace

from search_spaces.formats import packaged
from search_spaces.space import Setting, Space


@dataclass(frozen=True, kw_only=True)
class Profile:
    name: str
    match: str
    arch: str
    shipped: tuple[Setting, ...] = ()

    def matches(self, device: str) -> bool:
        return re.search(self.match, device, re.IGNORECASE) is not None


def profiles() -> dict[str, Profile]:
    known: dict[str, Profile] = packaged(dict[str, Profile], "devices.toml")
    return known


def short_name(device: str) -> str:
    """A device's profile, or its name in lower case with dashes."""
    for key, profile in profiles().items():
        if profile.matches(device):
            return key
    return "-".join(re.findall(r"[a-z0-9]+", device.lower())) or "device"


def is_called(device: str, asked: str) -> bool:
    """Whether `asked` is the device's full or short name."""
    return asked.lower() in (device.lower(), short_name(device))


def unmeasured_cards(arch: str, devices: str) -> list[str]:
    """Known cards that share an architecture, and so its patch, with a table's `devices` and are not among them."""
    measured = {short_name(device) for device in devices.split(" + ")}
    return [profile.name for key, profile in profiles().items() if profile.arch == arch and key not in measured]


def adreno_generation(device: str) -> str | None:
    """The generation under which llama.cpp files an Adreno, or None for any other device."""
    if "adreno" not in device.lower():
        return None
    signs = {"A6X": r"6\d\d", "A7X": "7[345]0", "A8X": "8[1345]0", "X1E": "X1", "X2E": "X2"}
    return next((generation for generation, sign in signs.items() if re.search(sign, device)), "ADRENO_UNKNOWN")


def llama_opencl_space(device: str) -> Space:
    """llama.cpp's OpenCL gates, with the values that the pinned release ships for the device's generation."""
    generation = adreno_generation(device)
    shipped = next((profile.shipped for profile in profiles().values() if profile.arch == generation), ())
    space: Space = packaged(Space, "llama_opencl.toml")
    return replace(space, shipped=shipped)
