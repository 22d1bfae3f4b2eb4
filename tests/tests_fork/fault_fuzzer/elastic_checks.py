"""Checks the results of an elastic scenario against its faults and layouts. Each check raises `AssertionError`."""

import math
from collections import defaultdict


def _get_samples_by_epoch(records):
    """Returns the samples that any rank has received in each epoch of one segment."""
    samples = defaultdict(set)
    for record in records:
        for (epoch, _), batch in record.batches.items():
            samples[epoch].update(batch)
    return samples


def _get_windows(segment, records):
    """Returns the microbatches of all ranks in each accumulation window of `segment`."""
    windows = defaultdict(list)
    for record in records:
        for (epoch, batch_idx), batch in record.batches.items():
            windows[epoch, batch_idx // segment.accumulation].append(batch)
    return [windows[key] for key in sorted(windows)]


def check_coverage(scenario, results):
    """Each epoch delivers every readable sample, except for those beyond `limit_train_batches` or `drop_last`."""
    samples = defaultdict(set)
    expected_counts = {}
    for segment, records in results:
        for epoch, new_samples in _get_samples_by_epoch(records).items():
            samples[epoch] |= new_samples
            expected_counts[epoch] = scenario.get_epoch_sample_count(segment)
    assert len(samples) == scenario.epoch_count, f"only the epochs {sorted(samples)} have batches"
    for epoch, expected_count in expected_counts.items():
        actual_count = len(samples[epoch] | scenario.unreadable_samples)
        assert actual_count >= expected_count, f"epoch {epoch} has {actual_count} samples, not {expected_count}"


def check_repeats(scenario, results):
    """Each restart repeats less than one accumulation window, apart from padding and replacements."""
    earlier_samples = defaultdict(set)
    replacement_count = len(scenario.unreadable_samples) if scenario.policy.get("bad_samples") == "replace" else 0
    for segment, records in results:
        padding_count = -scenario.sample_count % segment.world_size
        window_sample_count = segment.world_size * segment.batch_size * segment.accumulation
        for epoch, samples in _get_samples_by_epoch(records).items():
            repeat_count = len(samples & earlier_samples[epoch])
            limit = window_sample_count + padding_count + replacement_count
            assert repeat_count < limit, f"{segment} repeats {repeat_count} samples of epoch {epoch}"
            earlier_samples[epoch] |= samples


def check_updates(scenario, results):
    """Each delivered sample is in a gradient, or its invalid batch or skipped update is counted."""
    expected_counts = {"invalid_batches": 0, "skipped_updates": 0}
    for segment, records in results:
        expected_samples = []
        for window in _get_windows(segment, records):
            valid_batches = [batch for batch in window if batch and scenario.nan_samples.isdisjoint(batch)]
            invalid_count = len(window) - len(valid_batches)
            expected_counts["invalid_batches"] += invalid_count
            if valid_batches and (not invalid_count or scenario.policy.get("strategy") == "never_skip"):
                expected_samples.append(set().union(*valid_batches))
            else:
                expected_counts["skipped_updates"] += 1
        for rank, record in enumerate(records):
            assert record.trained_samples == expected_samples, (
                f"rank {rank} of {segment} trains on {record.trained_samples}, not {expected_samples}"
            )
    _, final_records = results[-1]
    for record in final_records:
        assert expected_counts.items() <= record.counts.items(), f"counts are {record.counts}, not {expected_counts}"


def check_dropped_samples(scenario, results):
    """Each unreadable sample is counted in each epoch, if no layout ends an epoch before its last sample."""
    if all(scenario.get_epoch_sample_count(segment) == scenario.sample_count for segment, _ in results):
        _, final_records = results[-1]
        actual_count = final_records[0].counts["dropped_samples"]
        minimum_count = len(scenario.unreadable_samples) * scenario.epoch_count
        assert actual_count >= minimum_count, f"`dropped_samples` is {actual_count}, not at least {minimum_count}"


def check_weights(scenario, results):
    """The weights are finite, and bitwise equal on all ranks of each segment."""
    for segment, records in results:
        assert all(map(math.isfinite, records[0].weights)), f"the weights of {segment} are not finite"
        assert all(record.weights == records[0].weights for record in records), f"the ranks of {segment} differ"


def check_validations(scenario, results):
    """A validation that is due at the end of each epoch completes exactly once."""
    if scenario.val_check_interval == 1.0:
        epochs = [epoch for _, records in results for epoch in records[0].validated_epochs]
        assert epochs == list(range(scenario.epoch_count)), f"the validated epochs are {epochs}"


ELASTIC_CHECKS = (check_coverage, check_repeats, check_updates, check_dropped_samples, check_weights, check_validations)
