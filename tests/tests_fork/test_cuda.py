"""Tests that need a real GPU. `make test DEVICE=cuda` runs them, and one GPU is enough."""

import math
import os
from dataclasses import astuple, replace
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from torch import nn
from torch.distributed import fsdp

from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities import InvalidLossPolicy
from tests_fabric.helpers.fault_schedules import BatchNormNet
from tests_pytorch.helpers.cpu_fsdp import FSDP
from tests_pytorch.helpers.deepspeed import DeepSpeedModel
from tests_pytorch.helpers.faults import (
    FaultSchedule,
    FaultyModel,
    TrainingResult,
    assert_matches_reference,
    assert_results_match,
    compute_reference,
    distribute_faults,
    flatten_parameters,
)
from tests_pytorch.helpers.ranks import TIMEOUT, create_test_trainer, run_on_ranks, set_unique_nccl_host
from tests_pytorch.helpers.sharding import FSDP2, WEIGHTED_SCHEDULE, ShardedModel

pytestmark = pytest.mark.skipif(os.environ.get("PL_TEST_ACCELERATOR") != "cuda", reason="needs `DEVICE=cuda`")
single = partial(FaultSchedule, dtype=torch.float32)


@pytest.mark.parametrize("fault", ["nan_input", "zero_weight"])
def test_sync_batchnorm(fault):
    """NaN reaches all ranks through the statistics. A batch of weight 0 adds no loss, but still shapes them."""
    schedule = FaultSchedule("never_skip", {(1, 2): fault}, batch_count=4, is_weighted=True, net=BatchNormNet)

    class Model(FaultyModel):
        def compute_loss(self, batch, index):
            return self.net(batch * math.nan if self.get_fault(index) == "nan_input" else batch)

        def on_train_end(self):
            self.observations = flatten_parameters(self.net), self.net.body.running_mean.clone()

    def on_two_ranks():
        schedule.create_trainer(sync_batchnorm=True).fit(model := Model(schedule))
        return model.observations

    def compute_single_process_result():
        net = schedule.build()
        optimizer = schedule.optimizer(net.parameters())
        for index in (0, 1, 3) if fault == "nan_input" else range(4):
            rows = torch.cat([schedule.get_batch(0, index), schedule.get_batch(1, index)])
            errors = net.head(net.body(net.stem(rows).sin())).squeeze(1) - rows.sum(1)
            optimizer.zero_grad()
            errors[: len(schedule.get_batch(0, 2)) if index == 2 else None].square().mean().backward()
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.95
        return flatten_parameters(net), net.body.running_mean

    ((weights, mean),) = run_on_ranks(1, compute_single_process_result)
    ranks = run_on_ranks(2, on_two_ranks)
    for local_weights, _ in ranks:
        torch.testing.assert_close(local_weights, weights, rtol=0, atol=1e-7)
    torch.testing.assert_close(ranks[0][1], mean, rtol=0, atol=1e-7)


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"], ids=["inductor", "cuda_graphs"])
def test_compiled_network(mode, world_size):
    class Compiled(FaultyModel):
        def configure_model(self):
            self.net.compile(mode=mode)

    faults = {(0, 3): "nan_input", (world_size - 1, 4): "none", (0, 6): "none_after_forward", (0, 7): "inf"}
    assert_matches_reference(single("never_skip", faults, world_size, batch_count=9), Compiled, tolerance=1e-5)


@pytest.mark.parametrize(("fault", "reference_fault"), [("forward", "none"), ("backward", "raises_in_backward")])
def test_running_out_of_memory(fault, reference_fault):
    def raise_out_of_memory(*_):
        torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device="cuda")

    def raise_out_of_memory_in_backward(layer, inputs, output):
        output.register_hook(raise_out_of_memory)

    class OutOfMemoryModel(FaultyModel):
        def compute_loss(self, batch, index):
            if self.get_fault(index) is None:
                return self.net(batch)
            with self.net.stem.register_forward_hook(
                raise_out_of_memory if fault == "forward" else raise_out_of_memory_in_backward
            ):
                return self.net(batch)

    policy = InvalidLossPolicy("never_skip", catch=(torch.cuda.OutOfMemoryError,))
    assert_matches_reference(
        FaultSchedule("never_skip", {(1, 1): reference_fault, (0, 4): reference_fault}),
        OutOfMemoryModel,
        invalid_loss_strategy=policy,
    )


def test_a_label_out_of_range_cannot_be_caught():
    class Mislabelled(FaultyModel):
        def compute_loss(self, batch, index):
            labels = torch.full((len(batch),), 5 if index == 1 else 0, device=self.device)
            return nn.functional.cross_entropy(self.net.stem(batch), labels)

    errors = []

    def job():
        policy = InvalidLossPolicy("never_skip", catch=(RuntimeError,))
        with pytest.raises(RuntimeError) as raised:
            FaultSchedule(world_size=1).create_trainer(invalid_loss_strategy=policy).fit(
                Mislabelled(FaultSchedule(world_size=1))
            )
        errors.append(raised)  # torch aborts the process if it frees pinned memory now
        return str(raised.value)

    assert "device-side assert" in run_on_ranks(1, job)[0]


def assert_sharded_run_matches_reference(schedule, create_strategy, model_cls, weights, tolerance=1e-10):
    """Runs each rank as a node with one GPU, because DeepSpeed and `ModelParallelStrategy` cannot share a GPU."""

    class Model(model_cls):
        def on_train_end(self):
            self.observations = weights(self)

    def job():
        set_unique_nccl_host()
        os.environ.update(NODE_RANK=os.environ["LOCAL_RANK"], LOCAL_RANK="0")
        options = {
            "accumulate_grad_batches": schedule.window_size,
            "num_nodes": schedule.world_size,
            "strategy": create_strategy(),
        }
        trainer = create_test_trainer(1, **options)
        model = Model(schedule, FSDP2())
        trainer.fit(model)
        lr = trainer.optimizers[0].param_groups[0]["lr"]
        return TrainingResult(model.observations, trainer.global_step, lr, astuple(trainer.invalid_loss_stats))

    assert_results_match(
        run_on_ranks(schedule.world_size, job), run_on_ranks(1, lambda: compute_reference(schedule))[0], tolerance
    )


class UnshardedModel(ShardedModel):
    def configure_model(self):
        pass


@pytest.mark.parametrize("offload", [False, True])
def test_fsdp(offload):
    strategy = partial(FSDPStrategy, auto_wrap_policy={nn.Linear}, cpu_offload=offload, timeout=TIMEOUT)
    schedule = replace(WEIGHTED_SCHEDULE, dtype=torch.float32, window_size=1 if offload else 2)
    assert_sharded_run_matches_reference(
        schedule, strategy, UnshardedModel, lambda model: FSDP().gather_weights(model.trainer.model, model.net), 1e-5
    )


@pytest.mark.parametrize("offload", [False, True])
def test_fsdp2(offload):
    class Strategy(ModelParallelStrategy):
        def model_to_device(self):  # Lightning would move the offloaded parameters back to the GPU
            pass

    class Model(ShardedModel):
        def configure_model(self):
            options = {"offload_policy": fsdp.CPUOffloadPolicy()} if offload else {}
            FSDP2(options=options).shard(self.net, self.device_mesh)

    def weights(model):
        return torch.cat([p.detach().cuda().full_tensor().flatten() for p in model.parameters()]).cpu()

    assert_sharded_run_matches_reference(WEIGHTED_SCHEDULE, partial(Strategy, 2, 1, timeout=TIMEOUT), Model, weights)


@pytest.mark.skipif(find_spec("deepspeed") is None, reason="needs DeepSpeed")
@pytest.mark.parametrize(("stage", "offload"), [(1, False), (2, True), (3, False), (3, True)])
def test_deepspeed(stage, offload):
    class Model(DeepSpeedModel):
        def __init__(self, schedule, layout):
            super().__init__(schedule)

    def strategy():
        sizes = {"reduce_bucket_size": 32, "allgather_bucket_size": 1000, "logging_batch_size_per_gpu": 1}
        strategy = DeepSpeedStrategy(stage=stage, offload_optimizer=offload, timeout=TIMEOUT, **sizes)
        strategy.config["zero_force_ds_cpu_optimizer"] = False  # its own Adam would have to be compiled
        return strategy

    def weights(model):
        from deepspeed.utils import safe_get_full_fp32_param

        return torch.cat([safe_get_full_fp32_param(p).detach().flatten().cpu() for p in model.parameters()]).double()

    faults = {**distribute_faults("nan_input"), (1, 6): "nan_gradient", (0, 9): "zero_weight"}
    schedule = single("never_skip", faults, batch_count=10, window_size=2, is_weighted=True)
    assert_sharded_run_matches_reference(schedule, strategy, Model, weights, 1e-5)
