"""Computes a scenario's expected result in one process, without Lightning.

It omits the invalid batches, so it computes no NaN and needs no rollback. A batch with finite inputs whose loss is then
made non-finite or `None` still updates codebooks, queues and metrics, as `docs/reference.md` and `docs/logging.md`
specify. It does not update normalization layers, nor metrics if it raised an exception.
"""

import copy
import math

import torch

from tests_fork.fault_fuzzer.data import get_clean_batch
from tests_fork.fault_fuzzer.metrics import compute_expected_metrics, compute_mean_squared_error
from tests_fork.fault_fuzzer.model import LR_DECAY, Net, build_optimizer, clone_tensors, copy_training_state
from tests_fork.fault_fuzzer.run_result import RunResult
from tests_fork.fault_fuzzer.scenario import AFTER_FORWARD, RAISED_AFTER_FORWARD, VALIDATION_BATCHES, WITHOUT_FORWARD

_VALID = (None, "nan_gradient")


class _ExpectedError(Exception):
    """The fork has to raise `InvalidLossError` here."""


def _broadcast(by_rank, source):
    by_rank[:] = [copy.deepcopy(by_rank[source]) for _ in by_rank]


class Reference:
    """`result` lists buffers and averages by rank. `history[n]` is the state after `n` optimizer steps."""

    def __init__(self, scenario):
        self.scenario = scenario
        self.result = RunResult()
        self.net = Net(scenario)
        self.optimizer = build_optimizer(scenario, self.net)
        self.buffers = [clone_tensors(self.net.named_buffers()) for _ in range(scenario.world_size)]
        self.averages = self._copy_tensors_by_rank()
        self.is_broadcast_pending = False
        self.history = [{**copy_training_state(self.net, self.optimizer), "average": self.averages[0]}]
        self.invalid_by_rank = [0] * scenario.world_size
        self.consecutive_skips = 0
        self.is_over_budget = False
        self.metric_updates = []
        self.shared_sums = []
        self.fatal_batch = math.inf
        if "shared_codebook" in scenario.layers:
            self.net.layers["shared_codebook"].update_from_sums = self.shared_sums.append
        try:
            for epoch in range(scenario.epoch_count):
                self._run_epoch(epoch)
        except _ExpectedError as stop:
            self.result.error = str(stop)
        self.result.average = self.averages if scenario.averaging else None

    def _run_epoch(self, epoch):
        scenario = self.scenario
        lengths = [self._get_readable_length(rank) for rank in range(scenario.world_size)]
        self.metric_updates = [[] for _ in lengths]
        for window_start in range(0, max(lengths), scenario.window_size):
            window = range(max(lengths))[window_start : window_start + scenario.window_size]
            self._run_window(window, lengths)
            self._check_budget(window[-1] + 1)
            if scenario.corrupt_weights_after == (epoch, window[-1]):
                raise _ExpectedError("a weight is not finite")
        if scenario.validation_faults is not None:
            self._validate()
        self.result.states.append({
            **copy_training_state(self.net, self.optimizer),
            "buffers": copy.deepcopy(self.buffers),
        })
        self.result.metrics.append(compute_expected_metrics(scenario, self.metric_updates))

    def _get_readable_length(self, rank):
        faults = self.scenario.faults
        length = self.scenario.lengths[rank]
        if "generator" not in self.scenario.loader:
            return length
        return next((index + 1 for index in range(length) if faults.get((rank, index)) == "unreadable"), length)

    def _get_readable_batch(self, rank, index):
        if (rank, index) not in self.scenario.short_batches:
            return get_clean_batch(rank, index)
        rows = slice(-1) if self.scenario.policy["bad_samples"] == "drop" else [1, 1]
        return [part[rows] for part in get_clean_batch(rank, index)]

    def _run_window(self, window, lengths):
        scenario = self.scenario
        losses = []
        faults = []
        valid_ranks = set()
        is_weighted = scenario.is_weighted or scenario.policy.get("bad_samples") == "drop"
        if self.is_broadcast_pending and scenario.loop != "fabric":
            _broadcast(self.buffers, 0)
        for index in window:
            self._check_budget(index)
            faults_by_rank = {
                rank: scenario.faults.get((rank, index)) for rank, length in enumerate(lengths) if index < length
            }
            should_sync = index == window[-1] or not scenario.no_sync
            if scenario.loop == "fabric" and any(fault not in WITHOUT_FORWARD for fault in faults_by_rank.values()):
                if self.is_broadcast_pending:
                    _broadcast(self.buffers, 0)
                self.is_broadcast_pending = should_sync
            for rank, fault in faults_by_rank.items():
                self._update_counts(rank, index, fault)
                loss = self._run_microbatch(rank, index, fault)
                if fault in _VALID:
                    losses.append((loss, len(self._get_readable_batch(rank, index)[0]) if is_weighted else 1))
                    valid_ranks.add(rank)
            faults += faults_by_rank.values()
            self._update_shared_codebook()
            if scenario.loop == "fabric" and should_sync:
                if source := min(valid_ranks, default=0):
                    _broadcast(self.buffers, source)
                valid_ranks.clear()
        if len(window) < scenario.window_size:
            self._check_budget(window[-1] + 1)
        if scenario.loop != "fabric":
            self._share_buffers(min(valid_ranks, default=0))

        has_invalid = any(fault not in _VALID for fault in faults)
        has_invalid_gradient = "nan_gradient" in faults or "raises_in_backward" in faults
        if not losses or has_invalid_gradient or (has_invalid and scenario.policy["strategy"] != "never_skip"):
            self._skip_step()
            return
        mean = sum(loss * weight for loss, weight in losses) / sum(weight for _, weight in losses)
        self._apply_step(mean * len(window) / scenario.window_size)
        self.result.counts["reweighted_updates"] += has_invalid

    def _share_buffers(self, source):
        """DDP itself sends rank 0's buffers before the next forward pass, but not in manual optimization."""
        if source > 0:
            _broadcast(self.buffers, source)
        self.is_broadcast_pending = self.scenario.loop == "automatic"

    def _is_stream_truncated(self, rank, index):
        """Returns whether this batch counts as a broken stream.

        Without a length, an iterator whose last batch failed is indistinguishable from a terminated generator.

        """
        is_last = index == self.scenario.lengths[rank] - 1
        is_truncated_by_loader = {"generator": True, "sized_generator": not is_last, "iterator": is_last}
        return self.scenario.faults.get((rank, index)) == "unreadable" and is_truncated_by_loader.get(
            self.scenario.loader, False
        )

    def _update_counts(self, rank, index, fault):
        scenario = self.scenario
        counts = self.result.counts
        counts["dropped_samples"] += (rank, index) in scenario.short_batches
        if fault in _VALID:
            return
        counts["invalid_batches"] += 1
        self.invalid_by_rank[rank] += 1
        is_sized = scenario.loader == "sized_generator"
        remaining_batch_count = scenario.lengths[rank] - index - 1
        is_truncated = self._is_stream_truncated(rank, index)
        counts["broken_streams"] += is_truncated
        counts["lost_batches"] += remaining_batch_count if is_truncated and is_sized else 0
        if scenario.policy["strategy"] == "raise":
            raise _ExpectedError("a microbatch is invalid under 'raise'")
        fraction = scenario.policy.get("max_invalid_fraction")
        self.is_over_budget |= fraction is not None and self.invalid_by_rank[rank] > 100 * fraction
        if is_truncated and fraction is not None:
            self.fatal_batch = min(self.fatal_batch, index + is_sized)
        self._check_budget(index)

    def _check_budget(self, index=-1):
        if self.is_over_budget or index >= self.fatal_batch:
            raise _ExpectedError("a rank is over `max_invalid_fraction`")

    def _run_microbatch(self, rank, index, fault):
        if fault not in (None, *AFTER_FORWARD, *RAISED_AFTER_FORWARD):
            return None
        rank_buffers = self.buffers[rank]
        self._use_buffers(rank_buffers)
        loss, outputs, targets = self.net(*self._get_readable_batch(rank, index))
        rank_buffers.update(
            clone_tensors(item for item in self.net.named_buffers() if fault in _VALID or "_norm." not in item[0])
        )
        if fault not in RAISED_AFTER_FORWARD:
            self.metric_updates[rank].append((outputs.detach(), targets))
        return loss

    def _update_shared_codebook(self):
        if len(self.shared_sums) == self.scenario.world_size:  # otherwise one rank has contributed NaN
            for rank_buffers in self.buffers:
                self._use_buffers(rank_buffers)
                self.net.layers["shared_codebook"].update_averages(sum(self.shared_sums))
                rank_buffers.update(clone_tensors(self.net.named_buffers()))
        self.shared_sums.clear()

    def _skip_step(self):
        self.result.counts["skipped_updates"] += 1
        self.consecutive_skips += 1
        if self.scenario.policy["strategy"] == "raise":
            raise _ExpectedError("a gradient is not finite under 'raise'")
        if self.consecutive_skips > self.scenario.policy.get("max_consecutive_skips", 100):
            raise _ExpectedError("too many optimizer steps in a row are skipped")

    def _apply_step(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        if self.scenario.clip_threshold is not None:
            torch.nn.utils.clip_grad_norm_(self.net.parameters(), self.scenario.clip_threshold)
        self.optimizer.step()
        self.optimizer.param_groups[0]["lr"] *= LR_DECAY
        self.result.trained_samples.append(self.net.get_samples_in_gradient())
        self.consecutive_skips = 0
        if self.scenario.averaging:
            self._update_average(**self.scenario.averaging)
        self.history.append({**copy_training_state(self.net, self.optimizer), "average": self.averages[0]})

    def _update_average(self, decay, use_buffers):
        updates = len(self.result.trained_samples)
        previous_averages = self.averages
        self.averages = self._copy_tensors_by_rank()
        for average, previous_average in zip(self.averages, previous_averages):
            for name, old in previous_average.items():
                if updates > 1 and (use_buffers or name not in self.buffers[0]):
                    new = average[name]
                    mixed = old + (new - old) / updates if decay is None else decay * old + (1 - decay) * new
                    average[name] = mixed.to(old.dtype)

    @torch.no_grad()
    def _validate(self):
        scenario = self.scenario
        net = Net(self.scenario).eval()
        if self.is_broadcast_pending:
            _broadcast(self.averages if scenario.averaging else self.buffers, 0)
        tensors = self.averages if scenario.averaging else self._copy_tensors_by_rank()
        self.is_broadcast_pending = False
        positions = [(rank, index) for rank in range(scenario.world_size) for index in range(VALIDATION_BATCHES)]
        valid_positions = [position for position in positions if position not in scenario.validation_faults]
        updates = [
            torch.func.functional_call(net, tensors[rank], get_clean_batch(rank, index))[1:]
            for rank, index in valid_positions
        ]
        self.result.validation.append(compute_mean_squared_error(updates))
        self.result.counts["invalid_evaluation_batches"] += len(scenario.validation_faults)

    def _copy_tensors_by_rank(self):
        return [clone_tensors([*self.net.named_parameters(), *rank_buffers.items()]) for rank_buffers in self.buffers]

    def _use_buffers(self, buffers):
        """Assigns clones of `buffers` to the network, because earlier graphs still reference the old tensors."""
        for name, tensor in buffers.items():
            layer, _, attribute = name.rpartition(".")
            setattr(self.net.get_submodule(layer), attribute, tensor.clone())
