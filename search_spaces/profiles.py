"""Known devices, by the short names that users type."""

import re
from dataclasses import dataclass

from search_spaces.formats import packaged


@dataclass(frozen=True, kw_only=True)
class Profile:
    name: str
    match: str
    arch: str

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
