# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
#
# Unless required by applicable law or agreed to in writing, software
# distributed under the License is distributed on an "AS IS" BASIS,
# WITHOUT WARRANTIES OR CONDITIONS OF ANY KIND, either express or implied.
# See the License for the specific language governing permissions and
# limitations under the License.
import math
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from tests_pytorch.helpers.faults import (
    FaultSchedule,
    FaultyModel,
    Net,
    assert_matches_reference,
    assert_results_match,
    both_strategies,
    compute_reference,
    create_sgd,
    distribute_faults,
    fit_schedule,
    get_training_result,
)
from tests_pytorch.helpers.ranks import assert_all_raise, collect_rank_results, run_on_ranks

FIND_UNUSED = {"find_unused_parameters": True}
STATIC_GRAPH = {"static_graph": True}
TINY_BUCKETS = {"bucket_cap_mb": 1e-5}


class Unused(Net):
    def __init__(self):
        super().__init__()
        self.unused_layer = nn.Linear(2, 2)


class Reentrant(Unused):
    def apply_body(self, hidden):
        return checkpoint(self.body, hidden, use_reentrant=True)


class ReentrantTwice(Net):
    def apply_body(self, hidden):
        return checkpoint(self.body, checkpoint(self.body, hidden, use_reentrant=True), use_reentrant=True)


class NonReentrant(Net):
    def apply_body(self, hidden):
        return checkpoint(self.body, hidden, use_reentrant=False)


class Sparse(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 5, sparse=True)

    def apply_body(self, hidden):
        return self.body(hidden * self.table((hidden[:, 0].nan_to_num() * 3).long() + 3))


@pytest.mark.parametrize("fault", ["none", "none_batch", "nan_input", "nan_from_head", "nan_leaf"])
@pytest.mark.parametrize(
    ("net", "ddp"),
    [
        pytest.param(Net, {"gradient_as_bucket_view": True, **TINY_BUCKETS}, marks=pytest.mark.slow),
        pytest.param(Unused, FIND_UNUSED, marks=pytest.mark.slow),
        (Unused, {"gradient_as_bucket_view": True, **FIND_UNUSED}),
        pytest.param(NonReentrant, {}, marks=pytest.mark.slow),
        (Reentrant, FIND_UNUSED),
        (Sparse, {"process_group_backend": "gloo"}),  # NCCL has no sparse all-reduce
    ],
)
def test_ddp_options_give_exact_mean(net, ddp, fault):
    optimizer = (lambda parameters: torch.optim.SGD(parameters, lr=0.05)) if net is Sparse else create_sgd
    assert_matches_reference(
        FaultSchedule(
            "never_skip", distribute_faults(fault), batch_count=8, window_size=2, net=net, ddp=ddp, optimizer=optimizer
        )
    )


@both_strategies
def test_reentrant_checkpoint_with_unused_parameters_on_four_ranks(strategy):
    assert_matches_reference(
        FaultSchedule(strategy, {(3, 1): "none", (1, 2): "inf"}, world_size=4, net=Reentrant, ddp=FIND_UNUSED)
    )


def test_parameter_used_only_by_invalid_microbatch_gets_no_gradient():
    class Model(FaultyModel):
        def training_step(self, batch, batch_idx):
            loss = self.compute_loss(batch, batch_idx)
            return {
                "loss": loss + self.net.unused_layer.bias.sum() if self.get_fault(batch_idx) else loss,
                "also": self.net(batch),
            }

    assert_matches_reference(
        FaultSchedule("never_skip", distribute_faults("nan_input"), net=Unused, ddp=FIND_UNUSED), Model
    )


@pytest.mark.parametrize("window_size", [1, 2])
@pytest.mark.parametrize("net", [Net, Unused, ReentrantTwice])
@pytest.mark.parametrize(
    "faults",
    [
        {(0, 0): "nan_input", (1, 3): "none", (0, 5): "nan_from_head", (1, 7): "none_batch"},
        pytest.param({(0, 0): "none", (1, 0): "nan_input", (0, 2): "none"}, marks=pytest.mark.slow),
    ],
)
def test_static_graph(net, faults, window_size):
    assert_matches_reference(
        FaultSchedule("never_skip", faults, batch_count=8, window_size=window_size, net=net, ddp=STATIC_GRAPH)
    )


@pytest.mark.parametrize("fault", ["none", "none_batch", "nan_leaf"])
def test_static_graph_whose_first_batch_has_no_graph(fault):
    schedule = FaultSchedule("never_skip", {(1, 0): fault}, ddp=STATIC_GRAPH)
    assert_matches_reference(schedule)
    for net in (Unused, ReentrantTwice):
        assert_all_raise(
            2, lambda: fit_schedule(replace(schedule, net=net)), "InvalidLossError", "static_graph", "NaN loss"
        )


@both_strategies
@pytest.mark.parametrize("ddp", [TINY_BUCKETS, {**TINY_BUCKETS, **FIND_UNUSED}])
@pytest.mark.filterwarnings("ignore:.*all_gather is deprecated:FutureWarning")
def test_collective_inside_backward(strategy, ddp):
    class Model(FaultyModel):
        def on_train_start(self):
            # In backward, the collective runs between the head's buckets and the stem's.
            self.net.apply_body = lambda x: self.net.body(self.all_gather(x, sync_grads=True)[self.global_rank])

    assert_matches_reference(
        FaultSchedule(
            strategy, distribute_faults("minus_inf"), net=Unused if "find_unused_parameters" in ddp else Net, ddp=ddp
        ),
        Model,
    )


@pytest.mark.parametrize("fault", ["none", "none_batch", "nan_without_graph"])
def test_sync_batchnorm_needs_a_graph(fault):
    class Model(FaultyModel):
        def on_train_start(self):
            self.norm = nn.SyncBatchNorm(2, affine=False, track_running_stats=False)  # DDP refuses one on the CPU

    peer, failing_rank = collect_rank_results(2, lambda: fit_schedule(FaultSchedule(None, {(1, 2): fault}), Model))
    assert failing_rank.name == "InvalidLossError"
    assert all(phrase in failing_rank.message for phrase in ("rank 1", "SyncBatchNorm", "NaN loss", "loss_weight"))
    assert peer.name in ("RuntimeError", "DistBackendError", "DistNetworkError")


@both_strategies
def test_communication_hook(strategy):
    class Model(FaultyModel):
        def on_train_start(self):
            self.trainer.model.register_comm_hook(None, default_hooks.allreduce_hook)

    assert_matches_reference(FaultSchedule(strategy, distribute_faults("nan_input")), Model)


@both_strategies
@pytest.mark.parametrize("fault", ["nan_input", "none", "nan_gradient"])
def test_powersgd(strategy, fault):
    class Model(FaultyModel):
        def on_fit_start(self):
            # At full rank the compression is lossless, so the reference still applies.
            options = {"matrix_approximation_rank": 5, "start_powerSGD_iter": 2, "min_compression_rate": 0}
            state = powerSGD_hook.PowerSGDState(None, **options)
            self.trainer.strategy._ddp_comm_state = state
            self.trainer.model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)

    assert_matches_reference(FaultSchedule(strategy, {(1, 3): fault}, dtype=torch.float32), Model, tolerance=1e-3)


def test_ignored_parameter_gets_mean_of_local_valid_microbatches():
    class Model(FaultyModel):
        def __init__(self, schedule):
            super().__init__(schedule)
            self.ignored_parameters = nn.ParameterList([torch.zeros(1)])
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(self, ["ignored_parameters.0"])

        def training_step(self, batch, batch_idx):
            if self.get_fault(batch_idx) == "nan_gradient":  # Only on this rank.
                return self.net(batch) + (self.ignored_parameters[0] * 0).sqrt().sum()
            return self.compute_loss(batch, batch_idx) + self.ignored_parameters[0].sum() * (batch_idx + 1)

        def on_before_optimizer_step(self, optimizer):
            self.observations.append(self.ignored_parameters[0].grad.item())

    results = assert_matches_reference(
        FaultSchedule("never_skip", {(0, 0): "inf", (1, 2): "nan_gradient"}, window_size=2), Model
    )
    assert [result.observations[::2] for result in results] == [[2, 5.5], [1.5, 5.5]]


@both_strategies
def test_freezing_and_unfreezing_in_mid_run(strategy):
    def set_requires_grad(net, index):
        net.stem.requires_grad_(index not in (0, 3))

    class Model(FaultyModel):
        def configure_optimizers(self):
            set_requires_grad(self.net, 0)  # After DDP has selected its parameters.
            return super().configure_optimizers()

        def on_train_batch_start(self, batch, batch_idx):
            set_requires_grad(self.net, batch_idx)

    schedule = FaultSchedule(strategy, {(0, 1): "none", (1, 3): "none", (0, 4): "inf"}, ddp=FIND_UNUSED)
    assert_results_match(
        run_on_ranks(2, lambda: fit_schedule(schedule, Model)), compute_reference(schedule, set_requires_grad)
    )


def test_permanently_frozen_layer():
    def create_net():
        model = Net()
        model.body.requires_grad_(False)
        return model

    assert_matches_reference(FaultSchedule("never_skip", distribute_faults("none"), net=create_net))


@both_strategies
def test_zero_redundancy_optimizer(strategy):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    schedule = FaultSchedule(
        strategy, {**distribute_faults("none"), (1, 1): "nan_gradient"}, optimizer=torch.optim.Adam
    )
    sharded = replace(
        schedule, optimizer=lambda parameters: ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=1e-3)
    )
    assert_results_match(run_on_ranks(2, lambda: fit_schedule(sharded)), compute_reference(schedule))


@pytest.mark.slow
def test_compiled_module():
    class Model(FaultyModel):
        def training_step(self, batch, batch_idx):
            return None if len(batch) == 1 else self.net(batch)

        def on_before_batch_transfer(self, batch, dataloader_idx):
            fault = self.get_fault(self.trainer.fit_loop.batch_idx + 1)
            return {None: batch, "none": batch[:1], "nan_input": batch * math.nan}[fault]

    schedule = FaultSchedule("never_skip", {(0, 0): "nan_input", (1, 2): "none", (1, 4): "nan_input"})

    def job():
        trainer = schedule.create_trainer()
        model = Model(schedule)
        trainer.fit(torch.compile(model, backend="aot_eager"))
        return get_training_result(trainer, model)

    assert_results_match(run_on_ranks(2, job), compute_reference(schedule))


def test_overridden_backward_is_unchanged_without_strategy():
    class Model(FaultyModel):
        def training_step(self, batch, batch_idx):
            self.loss = self.net(batch)
            return self.loss.detach()

        def backward(self, loss):
            self.loss.backward()

    assert_matches_reference(FaultSchedule(), Model)
