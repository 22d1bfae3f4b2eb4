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
from dataclasses import astuple, replace

import pytest
import torch
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from lightning.fabric import Fabric
from lightning.fabric.invalid_loss.history import InvalidLossError
from lightning.fabric.plugins import FSDPPrecision
from lightning.fabric.strategies import FSDPStrategy, ModelParallelStrategy
from tests_pytorch.helpers.cpu_fsdp import FSDP, simulate_cpu_offload, wrap_with_fsdp
from tests_pytorch.helpers.faults import (
    FaultSchedule,
    Net,
    TrainingResult,
    assert_results_match,
    compute_reference,
    flatten_parameters,
)
from tests_pytorch.helpers.ranks import TIMEOUT, run_on_ranks
from tests_pytorch.helpers.sharding import FSDP2, NAN_FAULTS, EvenNet, needs_cpu_fsdp2

pytestmark = needs_cpu_fsdp2

FAULTS = {(0, 0): "inf", (1, 1): "nan_input", (0, 2): "zero_weight", (1, 5): "nan_input"}
SCHEDULE = FaultSchedule("never_skip", FAULTS, window_size=3, is_weighted=True, dtype=torch.float32)


class CpuFSDPStrategy(FSDPStrategy):
    def setup_module(self, module):
        return super().setup_module(wrap_with_fsdp(self, module, self._fsdp_kwargs))


def launch_sharded_fabric(layout, setting, **options):
    if isinstance(layout, FSDP):
        strategy = layout.create_strategy(CpuFSDPStrategy)
    else:
        strategy = ModelParallelStrategy(layout.shard, layout.data, layout.tensor, timeout=TIMEOUT)
    fabric = Fabric(
        accelerator="cpu", strategy=strategy, devices=layout.world_size, invalid_loss_strategy=setting, **options
    )
    fabric.launch()
    return fabric


def setup_model_and_optimizer(fabric, schedule):
    model = fabric.setup_module(schedule.build())
    return model, fabric.setup_optimizers(schedule.optimizer(model.parameters()))


def run_microbatch(fabric, layout, schedule, model, index):
    """In a tensor-parallel group, only the last rank has the faults."""
    dp_rank, group_rank = divmod(fabric.global_rank, layout.group_size)
    fault = schedule.faults.get((dp_rank, index)) if group_rank == layout.group_size - 1 else None
    batch = schedule.get_batch(dp_rank, index)
    if fault in ("none", "none_after_forward"):
        if fault == "none_after_forward":
            model(batch)
        fabric.backward(None)
        return
    loss = model(batch * math.nan if fault == "nan_input" else batch)
    if fault == "nan_gradient":
        loss = loss + 1e37 * (loss - loss.detach())
    loss = loss * math.inf if fault == "inf" else loss
    fabric.backward(loss / schedule.window_size, loss_weight=0 if fault == "zero_weight" else len(batch))


def step_optimizer(optimizer):
    optimizer.step()
    optimizer.zero_grad()
    if not optimizer.step_was_skipped:
        optimizer.param_groups[0]["lr"] *= 0.95
    return not optimizer.step_was_skipped


def collect_result(fabric, layout, model, optimizer, steps):
    weights = layout.gather_weights(model._forward_module, model.module)
    return TrainingResult(weights, steps, optimizer.param_groups[0]["lr"], astuple(fabric.invalid_loss_stats))


def train(layout, schedule, sync_every_batch=True, discard_first_window=False, **options):
    fabric = launch_sharded_fabric(layout, schedule.strategy, **options)
    model, optimizer = setup_model_and_optimizer(fabric, schedule)
    steps = 0
    if discard_first_window:
        with fabric.no_backward_sync(model):
            fabric.backward(model(schedule.get_batch(0, 0)))
        optimizer.zero_grad()
    for index in range(schedule.batch_count):
        ends_window = (index + 1) % schedule.window_size == 0
        with fabric.no_backward_sync(model, enabled=not (sync_every_batch or ends_window)):
            run_microbatch(fabric, layout, schedule, model, index)
        if ends_window:
            if schedule.clip_threshold:
                fabric.clip_gradients(model, optimizer, max_norm=schedule.clip_threshold)
            steps += step_optimizer(optimizer)
    return collect_result(fabric, layout, model, optimizer, steps)


def verify_all(cases):
    by_rank = run_on_ranks(
        cases[0][0].world_size, lambda: [train(layout, schedule, **options) for layout, schedule, options in cases]
    )
    (references,) = run_on_ranks(1, lambda: [compute_reference(schedule) for _, schedule, _ in cases])
    for case, results, reference in zip(cases, zip(*by_rank), references):
        try:
            assert_results_match(results, reference, 1e-5)
        except AssertionError as error:
            raise AssertionError(f"{case}: {results} and not {reference}") from error


def test_two_ranks():
    skips = replace(SCHEDULE, strategy="skip_if_any", batch_count=9)
    layouts = [FSDP2(), FSDP(), FSDP({"use_orig_params": False, "sharding_strategy": "SHARD_GRAD_OP"})]
    variants = [
        (replace(SCHEDULE, clip_threshold=0.5), {}),
        (SCHEDULE, {"sync_every_batch": False, "discard_first_window": True}),
        (skips, {"sync_every_batch": False}),
    ]
    missing = {(0, 0): "none_after_forward", (1, 1): "none", (1, 2): "none", (0, 4): "none", (1, 4): "none"}
    variants.append((replace(SCHEDULE, faults=missing), {"sync_every_batch": False}))
    verify_all([(layout, *variant) for layout in layouts for variant in variants])


@pytest.mark.slow
def test_four_ranks():
    schedule = replace(SCHEDULE, net=EvenNet)
    hybrid = replace(SCHEDULE, world_size=4, faults={**FAULTS, (3, 4): "inf"})
    verify_all([
        (FSDP2(2, 2), schedule, {}),
        (FSDP2(2, 2), schedule, {"sync_every_batch": False}),
        (FSDP2(2, 2, hybrid=True), hybrid, {}),
    ])


def test_sharded_grad_scaler():
    schedule = replace(SCHEDULE, faults={**NAN_FAULTS, (0, 4): "nan_gradient"}, window_size=1)

    def job():
        plugin = FSDPPrecision("32-true")
        plugin.scaler = ShardedGradScaler("cpu", init_scale=1024.0)
        return train(FSDP(), schedule, plugins=plugin), plugin.scaler.get_scale()

    results, scales = zip(*run_on_ranks(2, job))
    assert_results_match(results, run_on_ranks(1, lambda: compute_reference(schedule))[0], 1e-5)
    assert scales == (512, 512)


@pytest.mark.slow
def test_cpu_offload():
    layouts = [FSDP({"cpu_offload": True, "use_orig_params": original}) for original in (True, False)]

    class Bypass(Net):
        has_body = True

        def apply_body(self, hidden):
            return self.body(hidden) if self.has_body else hidden

    def skip_then_bypass_unit(layout):
        fabric = launch_sharded_fabric(layout, "skip_if_any")
        model, optimizer = setup_model_and_optimizer(fabric, replace(SCHEDULE, net=Bypass))
        for _ in range(2):  # No optimizer step uses the gradients that these passes overwrite.
            fabric.backward(model(SCHEDULE.get_batch(0, 0)))
        optimizer.zero_grad()
        fabric.backward((model(SCHEDULE.get_batch(0, 0)) * 0).sqrt())
        assert not step_optimizer(optimizer)
        model.module.has_body = False
        fabric.backward(model(SCHEDULE.get_batch(0, 1)))
        assert step_optimizer(optimizer)

    def job():
        with simulate_cpu_offload():
            for layout in layouts:
                with pytest.raises(InvalidLossError, match="`cpu_offload` keeps only the last"):
                    train(layout, SCHEDULE)
                skip_then_bypass_unit(layout)
            return [train(layout, SCHEDULE, sync_every_batch=False) for layout in layouts]

    (reference,) = run_on_ranks(1, lambda: compute_reference(SCHEDULE))
    for results in zip(*run_on_ranks(2, job)):
        assert_results_match(results, reference, 1e-5)


def test_each_optimizer_counts_only_microbatches_of_its_model():
    schedules = [replace(SCHEDULE, strategy="skip_if_any", faults={(1, 1): "inf"}), replace(SCHEDULE, faults={})]

    def train_both(layout):
        fabric = launch_sharded_fabric(layout, "skip_if_any")
        pairs = [setup_model_and_optimizer(fabric, schedule) for schedule in schedules]
        steps = [0, 0]
        for index in range(SCHEDULE.batch_count):
            for schedule, (model, _) in zip(schedules, pairs):
                run_microbatch(fabric, layout, schedule, model, index)
            if index % 3 == 2:
                steps = [count + step_optimizer(optimizer) for count, (_, optimizer) in zip(steps, pairs)]
        return [collect_result(fabric, layout, *pair, count) for pair, count in zip(pairs, steps)]

    (references,) = run_on_ranks(
        1, lambda: [replace(compute_reference(schedule), stats=(1, 1, 0)) for schedule in schedules]
    )
    for by_layout in run_on_ranks(2, lambda: [train_both(layout) for layout in (FSDP2(), FSDP())]):
        for results in by_layout:
            for rank_result, reference in zip(results, references):
                assert_results_match([rank_result], reference, 1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")  # FSDP's own sharded checkpoints are deprecated
def test_counts_are_saved_and_a_dead_model_is_named():
    def job():
        for layout in (FSDP2(), FSDP({"use_orig_params": False})):
            fabric = launch_sharded_fabric(layout, "never_skip")
            model, optimizer = setup_model_and_optimizer(fabric, SCHEDULE)
            run_microbatch(fabric, layout, SCHEDULE, model, 0)
            step_optimizer(optimizer)
            fabric.save("saved", {"model": model, "optimizer": optimizer})

            fabric = launch_sharded_fabric(layout, "never_skip")
            model, optimizer = setup_model_and_optimizer(fabric, SCHEDULE)
            assert fabric.load("saved", {"model": model, "optimizer": optimizer}) == {}
            assert astuple(fabric.invalid_loss_stats) == (1, 0, 1)
            run_microbatch(fabric, layout, SCHEDULE, model, 3)
            optimizer.param_groups[0]["lr"] = math.nan
            step_optimizer(optimizer)
            with pytest.raises(InvalidLossError, match=r"dead: `stem\.weight`"):
                run_microbatch(fabric, layout, SCHEDULE, model, 4)

    run_on_ranks(2, job)


def test_missing_loss_reuses_method_and_outputs_of_last_valid_microbatch():
    class TwoHeads(Net):
        def __init__(self):
            super().__init__()
            self.spare = torch.nn.Linear(3, 1)

        def both(self, batch):
            x = batch.pop("x")
            return {"spare": self.spare(x), "loss": self(x)}

    schedule = FaultSchedule(
        "never_skip", {(1, 1): "none", (1, 2): "none"}, batch_count=4, net=TwoHeads, dtype=torch.float32
    )

    def job():
        layout = FSDP()
        fabric = launch_sharded_fabric(layout, schedule.strategy)
        model, optimizer = setup_model_and_optimizer(fabric, schedule)
        model.mark_forward_method("both")
        for index in range(schedule.batch_count):
            batch = {"x": schedule.get_batch(fabric.global_rank, index)}
            fabric.backward(None if (fabric.global_rank, index) in schedule.faults else model.both(batch)["loss"])
            step_optimizer(optimizer)
        return collect_result(fabric, layout, model, optimizer, schedule.batch_count)

    assert_results_match(run_on_ranks(2, job), run_on_ranks(1, lambda: compute_reference(schedule))[0], 1e-5)


def test_missing_loss_raises_without_usable_dummy_batch():
    def job():
        fabric = launch_sharded_fabric(FSDP2(), "never_skip")
        model, _ = setup_model_and_optimizer(fabric, SCHEDULE)
        with pytest.raises(InvalidLossError, match="`loss_weight` of 0"):
            fabric.backward(None)  # No microbatch has been valid yet.
        fabric.backward(model(SCHEDULE.get_batch(0, 0)) + model(SCHEDULE.get_batch(0, 1)))
        with pytest.raises(InvalidLossError, match="`loss_weight` of 0"):
            fabric.backward(None)  # The last valid microbatch had two forward passes.

    run_on_ranks(2, job)


def test_unfinished_window_is_dropped_with_its_unreduced_gradients():
    layout = FSDP2(2)
    schedule = FaultSchedule("never_skip", batch_count=1, dtype=torch.float32)

    def job():
        fabric = launch_sharded_fabric(layout, schedule.strategy)
        model, optimizer = setup_model_and_optimizer(fabric, schedule)
        with fabric.no_backward_sync(model):
            run_microbatch(fabric, layout, schedule, model, 5)
        optimizer.zero_grad()
        run_microbatch(fabric, layout, schedule, model, 0)
        optimizer.step()
        return flatten_parameters(model)

    for weights in run_on_ranks(2, job):
        torch.testing.assert_close(weights, compute_reference(schedule).weights, rtol=0, atol=1e-6)
