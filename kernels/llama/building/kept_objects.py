"""Keep the CUDA backend's object files with a build, so that a later build compiles only what its edits change."""

import hashlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from kernels.llama.building.build_directory import BuildDirectory

_OBJECTS = "objects"
_FILES_READ = "files-read.json"
_EDITS = "edits.json"


def keep_objects(directory: BuildDirectory, edits: Mapping[str, str]) -> None:
    """Add to the build's output the object files that it compiled, the files that each one read, and its edits."""
    # An object file that was copied from another build has read no files.
    compiled = {name: files for name, files in directory.files_read().items() if name.endswith(".cu.o") and files}
    (directory.output / _OBJECTS).mkdir(exist_ok=True)
    for name in compiled:
        shutil.copy(directory.folder / "build" / name, directory.output / _OBJECTS)
    (directory.output / _FILES_READ).write_text(json.dumps({Path(name).name: each for name, each in compiled.items()}))
    (directory.output / _EDITS).write_text(json.dumps(_digests(edits)))


def reusable_objects(build: Path, edits: Mapping[str, str]) -> list[Path]:
    """List the build's object files that read no file, directly or through a header, which it edited differently."""
    own: dict[str, str] = json.loads((build / _EDITS).read_bytes())
    differing = {path for path, _ in own.items() ^ _digests(edits).items()}
    files_read: dict[str, list[str]] = json.loads((build / _FILES_READ).read_bytes())
    return [build / _OBJECTS / name for name, files in files_read.items() if differing.isdisjoint(files)]


def _digests(edits: Mapping[str, str]) -> dict[str, str]:
    return {path: hashlib.sha256(text.encode("utf-8", "surrogateescape")).hexdigest() for path, text in edits.items()}
