"""Run a default tune, and report its wall time and its peak host memory. Further arguments go to `gatetune tune`.

    GATETUNE_CACHE=EMPTY_FOLDER python -m benchmarks.tune_cost --device cuda:0

The memory is the sum over the tuner and all its child processes, without mapped files. It needs Linux.
"""

import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

_SAMPLE_S = 0.5


def processes_under(root: int) -> list[tuple[str, int]]:
    """Return the name and the private bytes of the process and of each of its descendants."""
    statuses: list[dict[str, str]] = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            statuses.append(dict(re.findall(r"^(\w+):\s+(\S+)", (path / "status").read_text(), re.MULTILINE)))
    found = [each for each in statuses if each["Pid"] == str(root)]
    for parent in found:
        found += [each for each in statuses if each["PPid"] == parent["Pid"]]
    return [(each["Name"], 1024 * sum(int(each.get(kind, 0)) for kind in ("RssAnon", "RssShmem"))) for each in found]


def main() -> None:
    start, built_s, peaks = time.monotonic(), 0.0, {"building": 0, "timing": 0}
    with subprocess.Popen([sys.executable, "-m", "tuner", "tune", *sys.argv[1:]]) as tune:
        while tune.poll() is None:
            processes = processes_under(tune.pid)
            stage = "building" if any(name == "ninja" for name, _ in processes) else "timing"
            built_s = time.monotonic() - start if stage == "building" else built_s
            peaks[stage] = max(peaks[stage], sum(size for _, size in processes))
            time.sleep(_SAMPLE_S)
    print(f"The tune took {time.monotonic() - start:.0f} s on {os.cpu_count()} cores, {built_s:.0f} s of it to build.")
    print(*(f"Peak host memory while {stage}: {size / 1e9:.1f} GB." for stage, size in peaks.items()))
    sys.exit(tune.returncode)


if __name__ == "__main__":
    main()
