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
import logging
import math
import pickle
import threading
from contextlib import nullcontext
from dataclasses import astuple
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import fsspec
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import InvalidBatchRecorder
from lightning.pytorch.utilities.exceptions import InvalidLossError, MisconfigurationException
from lightning.pytorch.utilities.rng_state import _preserve_rng_state
from tests_pytorch.helpers.faults import FaultSchedule, FaultyModel, Net, assert_matches_reference, fit_schedule
from tests_pytorch.helpers.ranks import create_test_trainer

FORMAT_1_DIRECTORY = Path(__file__).parent / "invalid_batches" / "format_1"
FORMAT_3_DIRECTORY = Path(__file__).parent / "invalid_batches" / "format_3"
ONE_FAULT = FaultSchedule("never_skip", {(0, 1): "inf"}, world_size=1)


def load_only_record(directory, **options):
    (path,) = directory.glob("*.pt")
    return InvalidBatchRecorder.load(path, **options)


def test_ranks_share_max_records(tmp_path):
    faults = {(1, 0): "none_batch", (0, 1): "nan_gradient", (0, 3): "inf", (1, 3): "inf", (1, 5): "none"}
    assert_matches_reference(
        FaultSchedule("never_skip", faults), callbacks=InvalidBatchRecorder(tmp_path, max_records=4)
    )
    assert {path.name: InvalidBatchRecorder.load(path)["reason"] for path in tmp_path.glob("*.pt")} == {
        "epoch=0-step=0-batch=0-rank=1.pt": "none",
        "epoch=0-step=1-batch=1-rank=0.pt": "nonfinite_gradient",
        "epoch=0-step=1-batch=1-rank=1.pt": "nonfinite_gradient",
        "epoch=0-step=2-batch=3-rank=0.pt": "inf",
    }


def test_record_replays_the_loss(tmp_path):
    class Dropping(Net):
        def apply_body(self, hidden):
            return self.body(nn.functional.dropout(hidden))

    class Model(FaultyModel):
        def training_step(self, batch, batch_idx):
            loss = self.net(batch)
            self.observations.append(loss.item())
            return None if self.get_fault(batch_idx) else loss

    schedule = FaultSchedule("never_skip", {(0, 3): "none"}, world_size=1, window_size=2, net=Dropping)
    losses = fit_schedule(schedule, Model, callbacks=InvalidBatchRecorder(), default_root_dir=tmp_path).observations
    record = load_only_record(tmp_path / "invalid_batches")
    model = Model(schedule)
    model.load_state_dict(record["state_dict"])
    torch.set_rng_state(record["rng_states"]["cpu"])
    assert model.net(record["batch"]).item() == losses[3]


def test_raise_records_first_and_fsspec_urls_work():
    recorder = InvalidBatchRecorder("memory://records")
    with pytest.raises(RuntimeError, match="Invalid loss"):
        fit_schedule(FaultSchedule("raise", ONE_FAULT.faults, world_size=1), callbacks=recorder)
    (path,) = fsspec.filesystem("memory").glob("/records/*.pt")
    assert torch.equal(recorder.load(f"memory://{path}")["batch"], ONE_FAULT.get_batch(0, 1))
    assert recorder.state_dict() == {"records": 1}


def create_model_class(extra):
    class Model(FaultyModel):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return {"x": batch, "extra": extra}

        def training_step(self, batch, batch_idx):
            return super().training_step(batch["x"], batch_idx)

    return Model


@pytest.mark.parametrize(
    ("extra", "buffer_size", "omitted"),
    [
        (torch.zeros(10**6)[:2], 1, set()),
        (None, 10**5, {"state_dict"}),
        (torch.zeros(10**5), 1, {"state_dict", "batch"}),
        ("x" * 10**5, 1, {"state_dict", "batch"}),
        (threading.Lock(), 1, {"state_dict", "batch"}),
    ],
    ids=["view", "large model", "large tensor", "large string", "unpicklable"],
)
def test_parts_above_max_bytes_are_omitted(extra, buffer_size, omitted, tmp_path):
    def net():
        model = Net()
        model.register_buffer("large_buffer", torch.zeros(buffer_size))
        return model

    schedule = FaultSchedule("never_skip", ONE_FAULT.faults, world_size=1, net=net)
    fit_schedule(schedule, create_model_class(extra), callbacks=InvalidBatchRecorder(tmp_path, max_bytes=50_000))
    record = load_only_record(tmp_path)
    assert set(record["omitted"]) == {name for name in ("state_dict", "batch") if record[name] is None} == omitted
    assert next(tmp_path.glob("*.pt")).stat().st_size <= 50_000


@pytest.fixture
def get_messages(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "handlers", [caplog.handler])
    return lambda: list(dict.fromkeys(text for text in caplog.messages if text.startswith("`InvalidBatchRecorder`")))


@pytest.mark.parametrize("protocol", ["file", "memory"])
def test_failed_write_warns_and_leaves_nothing(protocol, tmp_path, monkeypatch, get_messages):
    filesystem = fsspec.filesystem(protocol)

    def upload_partially(filesystem, name, content):
        filesystem.pipe_file(name, content[:100])
        raise OSError("disk full")

    monkeypatch.setattr("lightning.fabric.utilities.atomic_write._upload_content", upload_partially)
    monkeypatch.setattr("os.fsync", Mock(side_effect=OSError("disk full")))
    assert fit_schedule(ONE_FAULT, callbacks=InvalidBatchRecorder(f"{protocol}://{tmp_path}")).steps == 5
    assert "disk full" in get_messages()[0]
    assert filesystem.find(str(tmp_path)) == [f"{tmp_path}/lost-v1-rank=0.jsonl"]


@pytest.mark.parametrize("prefix", ["", "file://", "memory://", "simplecache::memory://"])
def test_dirpath_with_glob_characters(prefix, tmp_path):
    filesystem = fsspec.filesystem("memory" if "memory" in prefix else "file")
    directory = f"{tmp_path}/layers=[2,4]/it's*?"
    fit_schedule(ONE_FAULT, callbacks=InvalidBatchRecorder(prefix + directory))
    path, log_path = filesystem.find(str(tmp_path))
    assert log_path == f"{directory}/lost-v1-rank=0.jsonl"
    assert path == f"{directory}/epoch=0-step=1-batch=1-rank=0.pt"
    assert InvalidBatchRecorder.load(prefix.split("::")[-1] + path)["reason"] == "inf"


def test_object_store_that_forbids_makedirs(tmp_path, monkeypatch):
    monkeypatch.setattr(type(fsspec.filesystem("memory")), "makedirs", Mock(side_effect=PermissionError))
    fit_schedule(ONE_FAULT, callbacks=InvalidBatchRecorder(f"memory://{tmp_path}"))
    assert len(fsspec.filesystem("memory").find(str(tmp_path))) == 2


@pytest.mark.parametrize("extra", [None, Fraction(1, 3)])
def test_message_contains_a_working_explain_call(extra, tmp_path, get_messages):
    fit_schedule(ONE_FAULT, create_model_class(extra), callbacks=InvalidBatchRecorder(tmp_path))
    (message,) = get_messages()
    assert ("weights_only=False" in message) == (extra is not None)
    names = {
        "InvalidBatchRecorder": InvalidBatchRecorder,
        "model": create_model_class(extra)(ONE_FAULT),
        "print": Mock(),
    }
    exec(message.partition("To find the cause: ")[2], names)  # noqa: S102
    assert names["print"].call_args.args[0].batch_idx == 1


def get_recorded_batches(record):
    return {entry["batch_idx"]: entry["batch"].tolist() for entry in (*record["window"], record)}


@pytest.mark.parametrize(
    ("faults", "expected_batch_indices"),
    [({}, [4, 5, 6, 7]), ({(0, 4): "none_batch"}, [5, 6, 7]), ({(0, 6): "inf"}, [4, 5, 7])],
)
def test_bad_gradient_records_the_valid_batches_of_its_window(faults, expected_batch_indices, tmp_path):
    class Overwriting(FaultyModel):
        def on_train_batch_start(self, batch, batch_idx):
            batch.mul_(2)

    schedule = FaultSchedule(
        "never_skip", {(0, 5): "nan_gradient", **faults}, world_size=1, batch_count=8, window_size=4
    )
    fit_schedule(schedule, Overwriting, callbacks=InvalidBatchRecorder(tmp_path))
    *others, record = (InvalidBatchRecorder.load(path) for path in sorted(tmp_path.glob("*.pt")))
    assert get_recorded_batches(record) == {
        index: schedule.get_batch(0, index).tolist() for index in expected_batch_indices
    }
    assert [other["window"] for other in others] == [[]] * len(faults)


def test_window_in_manual_optimization(tmp_path):
    class Manual(FaultyModel):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.compute_loss(batch, batch_idx))
            if batch_idx % 3 == 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

    fit_schedule(
        FaultSchedule("never_skip", {(0, 3): "nan_gradient"}, world_size=1),
        Manual,
        callbacks=InvalidBatchRecorder(tmp_path),
    )
    assert list(get_recorded_batches(load_only_record(tmp_path))) == [3, 4, 5]


def test_max_bytes_evicts_the_oldest_batches_of_the_window(tmp_path):
    schedule = FaultSchedule("never_skip", {(0, 0): "nan_gradient"}, world_size=1, window_size=6)
    fit_schedule(
        schedule, create_model_class(torch.zeros(10**5)), callbacks=InvalidBatchRecorder(tmp_path, max_bytes=10**6)
    )
    record = load_only_record(tmp_path)
    assert [entry["batch_idx"] for entry in record["window"]] == [4]
    assert set(record["omitted"]) == {"window"}


@pytest.mark.parametrize("attribute", ["to_local", "_is_flat_param", "ds_id"])
def test_state_dict_of_a_sharded_model_is_not_called(attribute, tmp_path):
    class Sharded(FaultyModel):
        state_dict = Mock()

        def on_fit_start(self):
            self.extra = nn.Parameter(torch.zeros(1))

        def on_train_start(self):
            setattr(self.extra, attribute, True)

    fit_schedule(ONE_FAULT, Sharded, callbacks=InvalidBatchRecorder(tmp_path))
    assert load_only_record(tmp_path)["omitted"] == {"state_dict": "the model is sharded"}
    Sharded.state_dict.assert_not_called()


@pytest.mark.parametrize("takes_device", [False, True])
def test_rng_state_of_any_device_type(takes_device, monkeypatch):
    device = torch.device("xpu", 1)
    generator = torch.Generator()
    backend = SimpleNamespace(
        get_rng_state=lambda: generator.get_state(), set_rng_state=lambda s: generator.set_state(s)
    )
    if takes_device:
        backend.get_rng_state = lambda device: {1: generator}[device.index].get_state()
        backend.set_rng_state = lambda state, device: {1: generator}[device.index].set_state(state)
    monkeypatch.setattr(torch, "xpu", backend, raising=False)
    with _preserve_rng_state(device):
        first = torch.rand(3, generator=generator)
    assert torch.equal(torch.rand(3, generator=generator), first)


def test_format_4(tmp_path):
    """Users keep these files, so the keys of this version never change."""
    fit_schedule(ONE_FAULT, callbacks=InvalidBatchRecorder(tmp_path))
    record = torch.load(next(tmp_path.glob("*.pt")), weights_only=True)
    assert set(record.pop("rng_states")) == {"cpu"}
    assert set(record.pop("host_rng_states")) == {"python", "numpy"}
    assert set(record.pop("state_dict")) == set(FaultyModel(ONE_FAULT).state_dict())
    assert torch.equal(record.pop("batch"), ONE_FAULT.get_batch(0, 1))
    assert record.pop("trainer")["num_training_batches"] == 6
    assert isinstance(record.pop("inductor"), bool)
    assert record == {
        "format_version": 4,
        **{"indices": [1], "has_custom_collate": False},
        **{"epoch": 0, "global_step": 1, "batch_idx": 1, "rank": 0, "global_rank": 0, "world_size": 1},
        **{"reason": "inf", "gradient": None, "exception": None, "window": [], "omitted": {}},
        "partial_state_dict": None,
        **{"precision": "32-true", "device": "cpu", "loss_scale": 1.0, "eval_modules": [], "frozen_parameters": []},
    }


def test_record_in_format_3_is_explained(tmp_path):
    fit_schedule(ONE_FAULT, callbacks=InvalidBatchRecorder(tmp_path))
    (path,) = tmp_path.glob("*.pt")
    record = InvalidBatchRecorder.load(path)
    del record["global_rank"]
    del record["partial_state_dict"]
    torch.save({**record, "format_version": 3}, path)
    assert InvalidBatchRecorder.load(path).keys() == record.keys()
    assert InvalidBatchRecorder.explain(path, FaultyModel(ONE_FAULT)).batch_idx == 1


class Format1Model(LightningModule):
    """Wrote the files in `format_1`, with NaN in batches 1, 4 and 5 of 6, and two batches to a window."""

    invalid_loss_strategy = "never_skip"

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(2, 1)

    def training_step(self, batch, batch_idx):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def test_record_of_the_first_release():
    path = FORMAT_1_DIRECTORY / "record.pt"
    record = InvalidBatchRecorder.load(path)
    torch.testing.assert_close(
        record.pop("batch"), torch.tensor([[1, 1.1], [1.2, 1.3], [math.nan, 1.5]]), equal_nan=True
    )
    Format1Model().load_state_dict(record.pop("state_dict"))
    torch.Generator().set_state(record.pop("rng_states")["cpu"])
    location = {"epoch": 0, "global_step": 0, "batch_idx": 1, "rank": 0, "world_size": 1}
    assert record == {"format_version": 1, **location, "reason": "nan", "precision": "32-true", "omitted": {}}
    explanation = InvalidBatchRecorder.explain(path, Format1Model())
    assert (explanation.batch_idx, explanation.samples, explanation.phase) == (1, [2], "input")


@pytest.mark.parametrize("limit", [1, 2])
def test_checkpoint_of_the_first_release(limit, tmp_path):
    """It ends on a skipped update, so the next one is the second in a row."""
    path = FORMAT_1_DIRECTORY / "checkpoint.ckpt"
    model = Format1Model()
    recorder = InvalidBatchRecorder(tmp_path)
    model.max_consecutive_skips = limit
    trainer = create_test_trainer(1, max_epochs=2, callbacks=recorder)
    with pytest.raises(InvalidLossError, match="max_consecutive_skips") if limit == 1 else nullcontext():
        trainer.fit(model, DataLoader([torch.full((3, 2), math.nan)], batch_size=None), ckpt_path=path)
    saved = torch.load(path, weights_only=True)
    torch.testing.assert_close(model.state_dict(), saved["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(trainer.optimizers[0].state_dict()["state"], saved["optimizer_states"][0]["state"])
    assert (trainer.global_step, astuple(trainer.invalid_loss_stats)) == (2, (4, 2, 1))
    assert recorder.state_dict() == {"records": 4}


@pytest.mark.parametrize("name", ["callback_after_fit.pkl", "callback_during_fit.pkl"])
def test_pickle_of_an_earlier_release_continues_recording(name, tmp_path, monkeypatch):
    """The callback had written one record when it was pickled."""
    monkeypatch.chdir(tmp_path)
    recorder = pickle.loads((FORMAT_3_DIRECTORY / name).read_bytes())
    assert (recorder.dirpath, recorder.max_records, recorder.state_dict()) == ("records", 5, {"records": 1})
    assert vars(recorder).keys() == vars(InvalidBatchRecorder()).keys()
    fit_schedule(ONE_FAULT, callbacks=recorder)
    assert load_only_record(tmp_path / "records")["reason"] == "inf"
    assert (tmp_path / "records" / "lost-v1-rank=0.jsonl").exists()
    assert pickle.loads(pickle.dumps(recorder)).state_dict() == {"records": 2}


@pytest.mark.parametrize("size", [0, 2, 100, 4200, -1])
def test_truncated_record(size, tmp_path):
    (tmp_path / "file.pt").write_bytes((FORMAT_1_DIRECTORY / "record.pt").read_bytes()[:size])
    with pytest.raises(ValueError, match="file.pt .* truncated"):
        load_only_record(tmp_path)
    with pytest.raises(ValueError, match="file.pt .* truncated"):
        InvalidBatchRecorder.explain(tmp_path / "file.pt", Format1Model())


def test_missing_record(tmp_path):
    with pytest.raises(FileNotFoundError):
        InvalidBatchRecorder.load(tmp_path / "file.pt")


@pytest.mark.parametrize("content", [{"format_version": 5}, [1]])
def test_unknown_format(content, tmp_path):
    torch.save(content, tmp_path / "file.pt")
    with pytest.raises(ValueError, match="not a record"):
        load_only_record(tmp_path)


@pytest.mark.parametrize("options", [{"max_records": 0}, {"max_bytes": 1.5}])
def test_invalid_limit_is_rejected(options):
    with pytest.raises(MisconfigurationException, match="positive integer"):
        InvalidBatchRecorder(**options)
