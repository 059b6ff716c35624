from dataclasses import replace

import numpy as np
import pytest

from kernels.declared.job import declared_job
from kernels.declared.ring import Ring
from kernels.devices import find_device
from kernels.opencl_queue import Queue
from kernels.worker import Worker
from search_spaces.errors import InputError
from search_spaces.space_file import SpaceFile
from tests.stand_ins.own_space import write_space
from tuner.deciding.plans import Policy
from tuner.running import run_job
from tuner.search import SearchOptions
from tuner.trials import QUICK


def job_of(path):
    return declared_job(SpaceFile.load(path), find_device("opencl"), (), (), 0)


def test_planted_faults_in_real_kernels_each_fail_their_own_trial(tmp_path, store):
    job = replace(job_of(write_space(tmp_path, range(8))), timeout_s=8)
    with Worker(job.open_bench, job.timeout_s) as bench:
        table = run_job(job, bench, store, SearchOptions(effort=QUICK, policy=Policy()))
    faults = {int(failure.arm[-1]): f"{failure.status} {failure.detail}" for failure in table.failures}
    expected = {1: "its error is", 2: "unwritten", 3: "past the end", 4: "crashed", 5: "hung", 6: "does not compile"}
    assert faults.keys() == expected.keys()
    assert all(expected[fault] in text for fault, text in faults.items()), faults
    assert table.value("fault", "F32") in (0, 7)


def test_cold_inputs_come_round_only_after_four_caches_of_others():
    queue = Queue(find_device("opencl"))
    weights = np.arange(1 << 20, dtype=np.int32)
    ring, seen = Ring(queue, {"w": weights}), []
    while (copy := ring.take()["w"]).offset not in seen:
        seen.append(copy.offset)
        assert (queue.read(copy, weights.nbytes).view(np.int32) == weights).all()
    assert len(seen) * weights.nbytes >= min(4 * queue.cache_bytes, queue.cold_bytes)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("shipped = 0", "shipped = 9", "gates.0.values: .*include `shipped`"),
        ("shipped = 0", "shiped = 0", "gates.0.shipped: Field required"),
        ('name = "fault"', 'name = "rows"', "gates.0.name: 'rows' is taken"),
        ("ceil_div(rows, 64)", "rowz // 64", "launches.0.groups: 'rowz' is unknown"),
        ("ceil_div(rows, 64)", "__import__('os').getpid()", "launches.0.groups: .* is not allowed"),
        ("ceil_div(rows, 64)", "rows // 0", "cannot be worked out"),
        ("ceil_div(rows, 64)", "9 ** 9 ** 9", "is not allowed"),
        ("ceil_div(rows, 64)", "rows - rows", "gives 0"),
        ("twice.cl", "absent.cl", "there is no file .*absent.cl"),
        ("[buffers]", "[buffers", "is not valid TOML"),
    ],
)
def test_a_mistake_in_a_space_file_is_reported_with_its_key(tmp_path, old, new, message):
    with pytest.raises(InputError, match=f"space.toml.*{message}"):
        job_of(write_space(tmp_path, old=old, new=new))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_space_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = write_space(tmp_path)
    plain = SpaceFile.load(path)
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert SpaceFile.load(path) == plain
