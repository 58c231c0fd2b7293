import os
import subprocess
import sys

import pytest

from rollcage.machine import cgroups, share


@pytest.mark.parametrize(
    ("environment", "in_group", "gpus", "expected"),
    [
        ({}, 1, 8, 1),
        ({"LOCAL_WORLD_SIZE": "4", "WORLD_SIZE": "16"}, 16, 8, 4),
        ({"LOCAL_WORLD_SIZE": "1", "SLURM_STEP_TASKS_PER_NODE": "4"}, 16, 8, 1),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2),4"}, 20, 1, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "WORLD_SIZE": "8"}, 1, 4, 4),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 1, 0, 2),
        ({"LOCAL_WORLD_SIZE": "many", "WORLD_SIZE": ""}, 3, 0, 3),
        ({"WORLD_SIZE": "16"}, 16, 8, 8),
    ],
)
def test_the_ranks_on_a_host_are_read_from_the_launcher_or_else_estimated(environment, in_group, gpus, expected):
    assert share.ranks_on_host(environment, in_group, gpus) == expected


def test_ranks_divide_the_cores():
    assert share.cores(4) * 4 == pytest.approx(share.cores(1))
    assert cgroups.usable_cores() - 1 < share.cores(1) <= cgroups.usable_cores()


@pytest.mark.processes
@pytest.mark.skipif(cgroups.usable_cores() < 2, reason="needs two cores")
def test_a_rank_that_is_bound_to_its_own_core_has_all_of_it():
    code = "import os; from rollcage.machine import share; os.sched_setaffinity(0, {%d}); print(share.cores(2))"
    assert float(subprocess.check_output([sys.executable, "-c", code % min(os.sched_getaffinity(0))])) == 1
