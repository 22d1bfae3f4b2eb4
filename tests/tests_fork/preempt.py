"""Stops `examples/preemptible.py` under torchrun at random moments, and compares its result with an uninterrupted run.

Every SIGTERM must leave a new checkpoint, from which the next start resumes exactly. Exits with 1 on a mismatch.

PYTHONPATH=tests python -m tests_fork.preempt 20 --sigterm-only
"""

import argparse
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests_fabric.helpers.ranks import find_free_port

EXAMPLE = Path(__file__).parents[2] / "examples" / "preemptible.py"
START_PATTERN = re.compile(r"Process (\d+) trains from step (\d+)\.")
STOP_PATTERN = re.compile(r"Stopping at `global_step=(\d+)`")
RESULT_PATTERN = re.compile("Done after.*")
TIMEOUT_SECONDS = 600
# The signal and its target. torchrun passes SIGTERM on to each rank's process group.
INTERRUPTION_KINDS = (
    (signal.SIGTERM, "torchrun"),
    (signal.SIGKILL, "one rank"),
    (signal.SIGTERM, "one rank"),
    (signal.SIGKILL, "both ranks"),
    (signal.SIGTERM, "every process"),
)


@dataclass
class Interruption:
    """Sends `signal_number` to `target`, `delay_seconds` after a checkpoint of at least `step` exists."""

    signal_number: signal.Signals
    target: str
    step: int
    delay_seconds: float
    rank_index: int

    def __str__(self):
        return f"{self.signal_number.name} to {self.target}"


def get_saved_step(directory):
    return max((int(path.stem.rpartition("=")[2]) for path in Path(directory).glob("*step=*.ckpt")), default=0)


def interrupt_job(torchrun, log_path, directory, interruption):
    """Waits for the interruption's step, and sends its signal. Returns the job's processes."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while (
        len(starts := START_PATTERN.findall(log_path.read_text())) < 2 or get_saved_step(directory) < interruption.step
    ):
        assert torchrun.poll() is None, log_path.read_text()
        assert time.monotonic() < deadline, log_path.read_text()
        time.sleep(0.01)
    launcher = psutil.Process(torchrun.pid)
    descendants = launcher.children(recursive=True)
    ranks = [psutil.Process(int(pid)) for pid, _ in starts]
    targets = {
        "torchrun": [launcher],
        "one rank": [ranks[interruption.rank_index]],
        "both ranks": ranks,
        "every process": [launcher, *ranks, *(process for process in descendants if process not in ranks)],
    }
    time.sleep(interruption.delay_seconds)
    for process in targets[interruption.target]:
        process.send_signal(interruption.signal_number)
    return descendants


def run_job(directory, epoch_count, interruption=None):
    """Returns the output of one start of the job."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={find_free_port()}", EXAMPLE, directory, f"--epochs={epoch_count}", "--accelerator=cpu"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    with tempfile.NamedTemporaryFile() as log_file:
        log_path = Path(log_file.name)
        torchrun = subprocess.Popen(command, stdout=log_file, stderr=log_file, env=environment)
        try:
            descendants = interrupt_job(torchrun, log_path, directory, interruption) if interruption else []
            torchrun.wait(TIMEOUT_SECONDS)
        finally:
            torchrun.terminate()
        _, survivors = psutil.wait_procs(descendants, timeout=30)
        survivors = [process for process in survivors if process.status() != psutil.STATUS_ZOMBIE]
        assert not survivors, f"{survivors} outlived their ranks"
        return log_path.read_text()


def compare_runs(interruption_count, sigterm_only=False, seed=0):
    """Returns the result line of the uninterrupted run, and that of the interrupted one."""
    generator = random.Random(seed)
    epoch_count = 10 + 3 * interruption_count
    kinds = [kind for kind in INTERRUPTION_KINDS if kind[0] == signal.SIGTERM or not sigterm_only]
    with tempfile.TemporaryDirectory() as reference_directory, tempfile.TemporaryDirectory() as directory:
        expected_output = run_job(reference_directory, epoch_count)
        last_step = get_saved_step(reference_directory) * 3 // 4
        steps = sorted(generator.randrange(last_step) for _ in range(interruption_count))
        interruptions = [
            Interruption(*kinds[index % len(kinds)], step, generator.uniform(0, 0.1), generator.randrange(2))
            for index, step in enumerate(steps)
        ]
        stop_step = None
        for interruption in [*interruptions, None]:
            start_time = time.time()
            output = run_job(directory, epoch_count, interruption)
            start_step = START_PATTERN.search(output)[2]
            print(f"from step {start_step}: {interruption or 'to the end'}", flush=True)
            assert stop_step in (None, start_step), f"the previous start had stopped at step {stop_step}\n{output}"
            assert "not exact" not in output, output
            assert ("Done after" in output) == (interruption is None), output
            stop_step = None
            if interruption and interruption.signal_number == signal.SIGTERM:
                path = Path(directory, "on_exception.ckpt")
                assert path.exists(), output
                assert path.stat().st_mtime > start_time, output
                stop_step = STOP_PATTERN.search(output)[1]
    return RESULT_PATTERN.search(expected_output)[0], RESULT_PATTERN.search(output)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("interruption_count", type=int)
    parser.add_argument("seed", type=int, nargs="?", default=0)
    parser.add_argument("--sigterm-only", action="store_true", help="never send SIGKILL")
    args = parser.parse_args()
    expected, actual = compare_runs(args.interruption_count, args.sigterm_only, args.seed)
    print(f"uninterrupted: {expected}\ninterrupted:   {actual}")
    return int(expected != actual)


if __name__ == "__main__":
    sys.exit(main())
