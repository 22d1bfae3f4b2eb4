"""Tests `examples/check_cluster.py`, with which users check their hardware."""

import contextlib
import io
import os
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests_pytorch.helpers.ranks import run_on_ranks

SCRIPT = Path(__file__).parents[2] / "examples" / "check_cluster.py"
ARGUMENTS = ["--accelerator=cpu", "--devices=2"]


@pytest.mark.slow
def test_script_passes_on_two_self_launched_ranks(tmp_path):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    options = {"cwd": tmp_path, "env": environment, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, SCRIPT, *ARGUMENTS], **options) as process:
        try:
            output, _ = process.communicate(timeout=300)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, output
    assert output.count(" pass\n") == 14
    assert output.endswith("14 of 14 passed\n")
    assert not list(tmp_path.iterdir())


def test_mismatch_on_one_rank_fails_on_every_rank():
    def job():
        def perturb_weights(optimizer, *_):
            optimizer.param_groups[0]["params"][0].data.add_(0.01 * dist.get_rank())

        register_optimizer_step_post_hook(perturb_weights)
        sys.argv = [str(SCRIPT), *ARGUMENTS, "--timeout=20"]
        script = runpy.run_path(str(SCRIPT))
        del script["FAULTS"][1:]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            return script["main"](), output.getvalue()

    (exit_code, table), other_rank_result = run_on_ranks(2, job)
    assert (exit_code, other_rank_result) == (1, (1, ""))
    assert table.count("FAIL: weights\n") == 2
