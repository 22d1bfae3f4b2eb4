import subprocess
import sys

import pytest

from tests_fork.preempt import EXAMPLE, INTERRUPTION_KINDS, compare_runs


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, torchrun's signal ends the loaders' workers")
def test_the_example_ends_with_the_same_weights_however_it_is_stopped():
    uninterrupted, interrupted = compare_runs(len(INTERRUPTION_KINDS))
    assert interrupted == uninterrupted
    assert " 0 invalid batches" not in uninterrupted


@pytest.mark.skipif(sys.platform == "win32", reason="needs bash")
@pytest.mark.parametrize(
    ("exit_code", "array_variables", "expected_output"),
    [
        (143, {}, "requeue 7\n"),
        (143, {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}, "requeue 7_3\n"),
        (1, {}, ""),
    ],
)
def test_batch_script_requeues_only_its_own_stopped_task(tmp_path, exit_code, array_variables, expected_output):
    for name, body in {"srun": f"exit {exit_code}", "scontrol": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:/usr/bin:/bin", "SLURM_JOB_ID": "7", **array_variables}
    result = subprocess.run(["bash", EXAMPLE.with_suffix(".sbatch")], env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (exit_code, expected_output)
