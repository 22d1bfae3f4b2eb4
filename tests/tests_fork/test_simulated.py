"""The simulated accelerator computes the same values as the CPU, and rejects what a GPU rejects."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests_fork.simulated import DEVICE, device_log
from tests_fork.simulated.process_group import BACKEND
from tests_fork.simulated.ranks import run_on_device
from tests_pytorch.helpers.faults import (
    FaultSchedule,
    FaultyModel,
    assert_results_match,
    compute_reference,
    get_training_result,
)
from tests_pytorch.helpers.ranks import TIMEOUT, run_on_ranks


def count_and_clear(entries):
    count = len(entries)
    entries.clear()
    return count


def test_tensor_operations_match_cpu_and_reject_mixed_devices():
    def job():
        ones = torch.ones(3, device=DEVICE)
        with pytest.raises(RuntimeError, match="same device"):
            ones + torch.ones(3)
        with pytest.raises(TypeError, match="no float64"):
            ones.double()
        norm = nn.BatchNorm1d(2).to(DEVICE)
        reference = nn.BatchNorm1d(2)
        rows = torch.randn(4, 2)
        torch.testing.assert_close(norm(rows.to(DEVICE)).cpu(), reference(rows))
        torch.testing.assert_close(norm.cpu().state_dict(), reference.state_dict())
        return (ones * torch.tensor(2.0))[1:].tolist()

    assert run_on_device(1, job, float64=False) == [[2.0, 2.0]]


def test_blocking_operations_are_logged():
    def job():
        ones = torch.ones(3, device=DEVICE)
        actions = {
            "arithmetic": lambda: (ones * 2).sum().isfinite(),
            "non-blocking upload": lambda: torch.ones(3).to(DEVICE, non_blocking=True),
            "non-blocking download": lambda: ones.to("cpu", non_blocking=True),
            "item": lambda: ones[0].item(),
            "tolist": ones.tolist,
            "upload": lambda: torch.tensor([1.0], device=DEVICE),
            "download into pageable memory": lambda: torch.empty(3).copy_(ones, non_blocking=True),
            "mask": lambda: ones[ones > 0],
            "synchronize": torch.accelerator.synchronize,
        }
        return {name: (action(), count_and_clear(device_log.host_syncs))[1] for name, action in actions.items()}

    (sync_counts,) = run_on_device(1, job)
    assert list(sync_counts.values()) == [0, 0, 0, 1, 1, 1, 1, 1, 1], sync_counts


def test_non_blocking_copy_completes_at_event_synchronize():
    def job():
        copy = torch.ones(1, device=DEVICE).to("cpu", non_blocking=True)
        event = torch.Event(DEVICE)
        event.record()
        assert copy.isnan().all()
        event.synchronize()
        return copy.item(), device_log.host_syncs

    assert run_on_device(1, job) == [(1.0, [])]


def test_unordered_stream_access_is_logged():
    def read_on_a_side_stream(is_ordered):
        values = torch.ones(3, device=DEVICE)
        side_stream = torch.Stream(DEVICE)
        if is_ordered:
            side_stream.wait_stream(torch.accelerator.current_stream())
        with side_stream:
            values.sum()
        return count_and_clear(device_log.races)

    assert run_on_device(1, lambda: [read_on_a_side_stream(True), read_on_a_side_stream(False)]) == [[0, 1]]


def test_process_group_enforces_nccl_rules():
    def job():
        rank = int(os.environ["LOCAL_RANK"])
        dist.init_process_group(BACKEND, rank=rank, world_size=2, timeout=TIMEOUT)
        with pytest.raises(RuntimeError, match="device type cpu"):
            dist.all_reduce(torch.ones(1))
        with pytest.raises(RuntimeError, match="NCCL would hang"):
            dist.all_reduce(torch.ones(1 + rank, device=DEVICE))
        values = torch.full((1,), 1.0 + rank, device=DEVICE)
        work = dist.all_reduce(values, async_op=True)
        values.clone()
        assert count_and_clear(device_log.races) == 1
        work.wait()
        names = [None, None]
        dist.all_gather_object(names, f"rank {rank}")
        return values.item(), names

    assert run_on_device(2, job) == [(3.0, ["rank 0", "rank 1"])] * 2


@pytest.mark.parametrize("world_size", [1, 2])
def test_run_without_guard_matches_cpu(world_size):
    schedule = FaultSchedule("off", world_size=world_size, window_size=2, clip_threshold=0.4)

    def job():
        trainer = schedule.create_trainer()
        model = FaultyModel(schedule)
        model.on_train_start = lambda: model.observations.extend([
            str(model.device),
            world_size > 1 and dist.get_backend(),
        ])
        trainer.fit(model)
        return get_training_result(trainer, model)

    for result in assert_results_match(
        run_on_device(world_size, job), run_on_ranks(1, lambda: compute_reference(schedule))[0]
    ):
        assert result.observations == [DEVICE, world_size > 1 and BACKEND]
