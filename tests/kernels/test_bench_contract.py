"""What every bench must do. A bench whose device is not here is skipped."""

import math

import pytest

from kernels.devices import survey
from kernels.worker import Worker
from search_spaces.work import SHIPPED, SHIPPED_AGAIN, Arm, cases_of
from tuner.arms import Arms
from tuner.progress import Listener
from tuner.tuning import make_job


@pytest.fixture(
    scope="module", params=[("opencl", "builtin"), pytest.param(("cuda", "llama.cpp"), marks=pytest.mark.slow)], ids=str
)
def opened(request):
    api, kernels = request.param
    device = next((device for device in survey().devices if device.api == api), None) or pytest.skip(f"no {api} device")
    job = make_job(device, kernels, None, (), ["Q4_K"], ["Llama-3.2-1B"] * (api == "cuda"), False, 0, Listener())
    with Worker(job.open_bench, job.timeout_s) as bench:
        yield job, bench


def test_every_arm_is_right_on_ragged_shapes(opened):
    job, bench = opened
    arms = Arms(job.space, cases_of(job.workload))
    for arm in arms.every():
        checks = [bench.check(seen, case) for case in job.ragged["Q4_K"] if (seen := arms.on(arm, case))]
        assert {check.status for check in checks} - {"ineligible"} == {"ok"}, arm


def test_shipped_launches_what_its_own_route_does_and_other_routes_differ(opened):
    job, bench = opened
    case = job.workload[0].case._replace(op="matmul")
    shipped = bench.check(SHIPPED, case)
    paths = {route.name: bench.check(Arm(route.name), case).path for route in job.space.routes_for(case.op)}
    assert paths[shipped.route] == shipped.path
    assert len(set(paths.values())) == len(paths)


def test_each_arm_gets_one_timing_with_device_time_beside_it(opened):
    job, bench = opened
    timings = bench.time(job.workload[0].case, [SHIPPED, Arm(job.space.routes[1].name), SHIPPED_AGAIN])
    assert len(timings) == 3
    assert all(0 < timing.device_us <= timing.time_us < math.inf for timing in timings)


def test_the_conditions_hold_the_bandwidth_ceiling(opened):
    assert opened[1].conditions()["bandwidth_gb_s"] > 0
