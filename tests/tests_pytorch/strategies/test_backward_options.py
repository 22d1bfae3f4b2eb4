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
"""Options of DDP and FSDP2 that change when or how gradients are reduced."""

import inspect
import warnings

import pytest
import torch
from tests_fabric.helpers.fabric_loop import launch_fabric
from torch.distributed import fsdp
from torch.nn.parallel import DistributedDataParallel

from lightning.fabric.strategies import ModelParallelStrategy
from lightning.fabric.utilities import InvalidLossError
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tests_pytorch.helpers.faults import (
    FaultSchedule,
    FaultyModel,
    ManualFaultyModel,
    assert_results_match,
    compute_reference,
    distribute_faults,
    fit_schedule,
    flatten_parameters,
)
from tests_pytorch.helpers.ranks import TIMEOUT, run_on_ranks
from tests_pytorch.helpers.sharding import (
    FSDP2,
    WEIGHTED_SCHEDULE,
    Case,
    ManualModel,
    ShardedModel,
    assert_cases_match_reference,
    needs_cpu_fsdp2,
)

needs_manual_finalization = pytest.mark.skipif(
    not hasattr(DistributedDataParallel, "finalize_backward"), reason="needs torch 2.16"
)


def enable_manual_finalization(wrapper):
    if isinstance(wrapper, DistributedDataParallel):
        wrapper.require_manual_backward_finalization = True
    else:
        wrapper.set_manual_backward_finalization(True)


class ManualFinalization:
    """A mixin that enables the mode on `enabling_ranks` in `enabling_hook`. The batch hook does so in batch 2."""

    enabling_hook = "on_train_batch_start"
    enabling_ranks = (0, 1)
    is_enabled = False

    def get_wrapper(self):
        return self.net if isinstance(self, ShardedModel) else self.trainer.strategy.model

    def enable_in_hook(self, hook_name):
        if hook_name == self.enabling_hook and self.global_rank in self.enabling_ranks:
            enable_manual_finalization(self.get_wrapper())
            self.is_enabled = True

    def on_fit_start(self):
        self.enable_in_hook("on_fit_start")

    def on_train_start(self):
        self.enable_in_hook("on_train_start")

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 2:
            self.enable_in_hook("on_train_batch_start")

    def on_after_backward(self):
        if self.is_enabled:
            self.get_wrapper().finalize_backward()


def build_program(base_class, schedule, **attributes):
    model_class = type("Model", (ManualFinalization, base_class), attributes)
    if issubclass(base_class, ShardedModel):
        return Case(schedule, model_cls=model_class).build()
    return schedule.create_trainer(), model_class(schedule)


@needs_manual_finalization
@pytest.mark.parametrize("base_class", [FaultyModel, ManualFaultyModel, ShardedModel, ManualModel])
def test_manual_finalization_is_refused_before_the_next_optimizer_step(base_class):
    schedule = FaultSchedule("never_skip", {(1, 2): "nan_input"})
    # FSDP2's mode moves a collective, so it must be the same on all ranks
    late_ranks = (0, 1) if issubclass(base_class, ShardedModel) else (1,)
    cases = [
        ("on_fit_start", (0, 1), MisconfigurationException, 0),
        ("on_train_start", (0, 1), InvalidLossError, 0),
        ("on_train_batch_start", late_ranks, InvalidLossError, 2),
    ]

    def job():
        for hook_name, ranks, error_class, expected_step in cases:
            trainer, model = build_program(base_class, schedule, enabling_hook=hook_name, enabling_ranks=ranks)
            with pytest.raises(error_class, match="'never_skip'` does not work with .*manual_backward_finalization"):
                trainer.fit(model)
            assert trainer.global_step == expected_step

    run_on_ranks(2, job)


@needs_manual_finalization
@pytest.mark.parametrize("base_class", [FaultyModel, ManualFaultyModel, ShardedModel, ManualModel])
def test_manual_finalization_trains_unprotected_with_nothing_set(base_class):
    schedule = FaultSchedule()

    def job():
        trainer, model = build_program(base_class, schedule)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.fit(model)
        return flatten_parameters(model.net), [
            str(warning.message) for warning in caught if "finalization" in str(warning.message)
        ]

    results = run_on_ranks(2, job)
    for weights, _ in results:
        torch.testing.assert_close(weights, compute_reference(schedule).weights, rtol=0, atol=1e-10)
    (message,) = results[0][1]
    assert "batch 3 on, invalid losses are not fully handled" in message


@needs_manual_finalization
@pytest.mark.parametrize("is_sharded", [False, True])
def test_fabric_refuses_manual_finalization(is_sharded):
    schedule = FaultSchedule("never_skip")

    def job():
        options = {}
        if is_sharded:
            options["strategy"] = ModelParallelStrategy(FSDP2().shard, 2, 1, timeout=TIMEOUT)
        fabric = launch_fabric(schedule, **options)
        model = fabric.setup(schedule.build())
        optimizer = fabric.setup_optimizers(schedule.optimizer(model.parameters()))
        fabric.backward(model(schedule.get_batch(fabric.global_rank, 0)))
        optimizer.step()
        optimizer.zero_grad()
        enable_manual_finalization(model._forward_module)
        with pytest.raises(InvalidLossError, match="does not work with .*manual_backward_finalization"):
            fabric.backward(model(schedule.get_batch(fabric.global_rank, 1)))

    run_on_ranks(2, job)


@pytest.mark.parametrize(
    "options",
    [
        {"batched_grad_copy": True},
        {"batched_grad_copy": True, "gradient_as_bucket_view": True, "find_unused_parameters": True},
        {"lazy_bucket_allocation": True},
        {"lazy_bucket_allocation": True, "gradient_as_bucket_view": True, "find_unused_parameters": True},
        {"bucket_cap_mb_list": [1, 2], "forward_sync_buffers": False},
    ],
    ids="-".join,
)
def test_ddp_bucket_options_give_the_weighted_mean(options):
    if not options.keys() <= inspect.signature(DistributedDataParallel).parameters.keys():
        pytest.skip("needs a newer torch")
    faults = {**distribute_faults("none"), (1, 1): "nan_input", (0, 7): "nan_from_head"}
    schedule = FaultSchedule("never_skip", faults, batch_count=10, window_size=2, is_weighted=True, ddp=options)
    assert_results_match(run_on_ranks(2, lambda: fit_schedule(schedule)), compute_reference(schedule))


@needs_cpu_fsdp2
def test_fsdp2_reduction_options_give_the_weighted_mean():
    def create_case(method_name, value):
        class Layout(FSDP2):
            def shard(self, net, mesh):
                getattr(super().shard(net, mesh), method_name)(value)

        return Case(WEIGHTED_SCHEDULE, Layout())

    values = {
        "set_keep_unsharded_storage": True,
        "set_reduce_scatter_unused_params": True,
        "set_reduce_scatter_max_input_buffers": 2,
        "set_force_sum_reduction_for_comms": True,
    }
    assert_cases_match_reference({
        name: create_case(name, value) for name, value in values.items() if hasattr(fsdp.FSDPModule, name)
    })
