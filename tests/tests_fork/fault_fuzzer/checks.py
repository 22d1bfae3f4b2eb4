"""Compares each rank's result with the reference. Each check raises `AssertionError` on a mismatch."""

import io

import torch

from tests_fork.fault_fuzzer.data import get_clean_batch
from tests_fork.fault_fuzzer.model import Net, build_optimizer, copy_training_state


def _assert_close(label, actual, expected, tolerance=1e-8):
    try:
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    except AssertionError as error:
        raise AssertionError(f"{label}: {' '.join(str(error).split())}") from None


def check_samples(reference, results):
    """Each sample contributes to an optimizer step, or is reported in the counts or by an error."""
    expected = reference.result
    for rank, result in enumerate(results):
        message = f"rank {rank} ends with the error {result.error!r}, and the reference with {expected.error!r}"
        assert (result.error is None) == (expected.error is None), message
        assert result.trained_samples == expected.trained_samples, (
            f"rank {rank} trains on {result.trained_samples}, not {expected.trained_samples}"
        )
        if expected.error is None:
            assert result.counts == expected.counts, f"rank {rank} counts {result.counts}, not {expected.counts}"


def check_state(reference, results):
    """Each rank's state after each epoch equals the reference's, and the weights are bitwise equal on all ranks."""
    expected = reference.result
    for rank, result in enumerate(results):
        assert len(result.states) >= len(expected.states), f"rank {rank} ends only {len(result.states)} epochs"
        for epoch, (state, expected_state) in enumerate(zip(result.states, expected.states)):
            label = f"rank {rank}, epoch {epoch}"
            for part in ("weights", "optimizer", "lr"):
                _assert_close(f"{label}, {part}", state[part], expected_state[part])
            _assert_close(f"{label}, buffers", state["buffers"], expected_state["buffers"][rank])
            _assert_close(f"{label}, weights against rank 0", state["weights"], results[0].states[epoch]["weights"], 0)
            _assert_close(f"{label}, metrics", result.metrics[epoch], expected.metrics[epoch], 1e-5)
        validation = result.validation[: len(expected.validation)]
        _assert_close(f"rank {rank}, validation", validation, expected.validation, 1e-5)
        if expected.average is not None and expected.error is None:
            _assert_close(f"rank {rank}, average", result.average, expected.average[rank])


def check_checkpoints(reference, results):
    """Every file that remains loads, holds the reference's state at its step, and can be trained further."""
    scenario = reference.scenario
    result = results[0]
    if result.has_saved:
        assert any(name.endswith(".ckpt") for name in result.files), "no checkpoint remains"
    for name, content in result.files.items():
        checkpoint = torch.load(io.BytesIO(content), weights_only=True)
        net = Net(scenario)
        optimizer = build_optimizer(scenario, net)
        if name.startswith("bare"):
            net.load_state_dict(checkpoint)
        else:
            _load_and_compare(name, checkpoint, net, optimizer, reference)
        net.eval()(*get_clean_batch(0, 0))[0].backward()
        optimizer.step()
        for key, tensor in net.state_dict().items():
            assert tensor.isfinite().all(), f"{name}: {key} is not finite after one more step"


def _load_and_compare(name, checkpoint, net, optimizer, reference):
    assert checkpoint["global_step"] < len(reference.history), f"{name} is from a step that should not have run"
    expected_state = reference.history[checkpoint["global_step"]]
    if reference.scenario.loop == "fabric":
        net.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
    else:
        remove_net_prefix = lambda state: {key.removeprefix("net."): tensor for key, tensor in state.items()}
        if reference.scenario.averaging:
            net.load_state_dict(remove_net_prefix(checkpoint["state_dict"]))
            average = {key: expected_state["average"][key] for key in expected_state["weights"]}
            _assert_close(f"{name}, average", copy_training_state(net, optimizer)["weights"], average)
            assert all(buffer.isfinite().all() for buffer in net.buffers()), f"{name}: the average is not finite"
        net.load_state_dict(
            remove_net_prefix(checkpoint["current_model_state" if reference.scenario.averaging else "state_dict"])
        )
        optimizer.load_state_dict(checkpoint["optimizer_states"][0])
    state = copy_training_state(net, optimizer)
    for part in ("weights", "optimizer"):
        _assert_close(f"{name}, {part}", state[part], expected_state[part])


def check_workers(reference, results):
    """No loader's worker outlives the run. The garbage collector would later stall its rank for five seconds."""
    for rank, result in enumerate(results):
        assert not result.leaked_worker_count, f"rank {rank} leaves {result.leaked_worker_count} workers running"


CHECKS = (check_samples, check_state, check_checkpoints, check_workers)
