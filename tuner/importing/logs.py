"""What the log lines around llama-bench's results say of the device."""

import re
from typing import NamedTuple

_DEVICES = (
    r"^\s*Device \d+: ([^,\n]+),",
    r"ggml_vulkan: \d+ = ([^|\n]+?)(?: \([^()]*\))? \|",
    r"ggml_opencl: device: '([^'\n]+?)(?: \(OpenCL[^'\n]*)?'",
    r"GPU name:\s+(.+)",
    r"^\|\s+\d+\s+((?:NVIDIA|Tesla) [^|.\n]+?)\s+(?:On|Off)\s+\|",
)
_FALL_BACK = re.compile(
    r"platform IDs not available|no OpenCL platforms?\b|could(?: not|n't)? find any OpenCL|failed to initialize "
    r"(?:CUDA|ROCm)|no usable GPU found|ggml_vulkan: No devices found|no (?:CUDA|ROCm)-capable device",
    re.IGNORECASE,
)


class Log(NamedTuple):
    device: str = ""
    fell_back: bool = False


def logs_by_line(text: str) -> list[Log]:
    """What holds at each line, from line 1 on. A fall-back holds until a later run finds a device."""
    logs, now = [], Log()
    for line in text.split("\n"):
        names = (found[1] for pattern in _DEVICES if (found := re.search(pattern, line, re.IGNORECASE)))
        if _FALL_BACK.search(line):
            now = now._replace(fell_back=True)
        elif name := " ".join(next(names, "").split()):
            now = Log(f"{now.device}, {name}" if re.match(r"\s*Device [1-9]", line) and now.device else name)
        logs.append(now)
    # A log that was saved apart and added below holds for the results above it.
    first = next((log for log in logs if log != Log()), Log())
    return [first if log == Log() else log for log in logs]
