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
import pickle
import random
from collections import UserDict, namedtuple
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import InvalidBatchRecorder
from lightning.pytorch.utilities import InvalidLossPolicy
from tests_pytorch.helpers.ranks import create_test_trainer, run_on_ranks

explain = InvalidBatchRecorder.explain


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Model(LightningModule):
    """`middle` gets the hidden values, all in (0, 1), and each sample's gain."""

    invalid_loss_strategy = "never_skip"

    def __init__(self, middle=lambda hidden, gain: (hidden * gain).log(), norm=nn.Identity):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(3, 5), norm(), nn.Sigmoid())
        self.middle = Apply(middle)
        self.head = nn.Linear(5, 1)

    def compute_loss(self, x, gain):
        return self.head(self.middle(self.stem(x), gain)).square().mean()

    def training_step(self, batch, batch_idx):
        return self.compute_loss(batch["x"], batch["gain"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def create_batches(gains, size=8):
    """Three batches. `gains` maps samples of the second one to a gain other than 1."""
    torch.manual_seed(0)
    batches = [{"x": torch.randn(size, 3), "gain": torch.ones(size, 1)} for _ in range(3)]
    for sample, gain in gains.items():
        batches[1]["gain"][sample] = gain
    return batches


@pytest.fixture
def fit_and_record(tmp_path):
    def fit(model, batches, callbacks=(), max_bytes=2**20, **options):
        recorder = InvalidBatchRecorder(tmp_path, max_records=1, max_bytes=max_bytes)
        loader = DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)
        create_test_trainer(1, callbacks=[recorder, *callbacks], **options).fit(model, loader)
        (path,) = tmp_path.glob("*.pt")
        return path

    return fit


def get_findings(explanation):
    return (
        explanation.batch_idx,
        explanation.samples,
        explanation.phase,
        explanation.layer,
        explanation.operation and explanation.operation.split()[0],
    )


class SquareRoot(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sqrt()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / ctx.saved_tensors[0].sqrt() / 2


def log_after_harmless_nans(hidden, gain):
    """NaN and -inf arise in the same tensor as the fault, and earlier, but do not reach the loss."""
    harmless_nans = (hidden.detach() - 2).sqrt()
    both = torch.cat([harmless_nans, torch.zeros_like(hidden).log(), (hidden * gain).log()], 1)
    return torch.where(both[:, :5].isnan(), both[:, 10:], both[:, :5]) + both[:, 5:10].exp()


def apply_masked_softmax(hidden, gain):
    """The last column is always masked, and a gain of 0 masks all."""
    mask = torch.zeros_like(hidden).masked_fill((gain == 0) | (torch.arange(5) == 4), -math.inf)
    return (hidden + mask).softmax(-1)


def log_in_place(hidden, gain):
    hidden = hidden * gain
    hidden[:, 1:3].log_()
    return hidden


def divide_gradient_by_gain(hidden, gain):
    hidden = hidden * 2
    hidden.register_hook(lambda gradient: gradient / gain)
    return hidden


FAULT_CASES = {
    "forward": (lambda h, g: (h * g).log(), {5: -1}, [5], "forward", "log"),
    "several samples": (lambda h, g: (h * g).log(), {0: -1, 3: 0, 7: -1}, [0, 3, 7], "forward", "log"),
    "two faults": (lambda h, g: (h * g).log() + (h * g).exp(), {1: -1, 6: 1e4}, [1, 6], "forward", "log"),
    "backward": (lambda h, g: (h * g).sqrt(), {2: 0, 4: 0}, [2, 4], "backward", "sqrt"),
    "custom function": (lambda h, g: SquareRoot.apply(h * g), {2: 0}, [2], "backward", "div"),
    "where hides it from the loss": (lambda h, g: (h * g).sqrt().where(g > 0, 0), {3: -1}, [3], "backward", "sqrt"),
    "masked away": (log_after_harmless_nans, {6: -1}, [6], "forward", "log"),
    "beside a mask": (lambda h, g: apply_masked_softmax((h * g).exp(), g), {1: 1e4}, [1], "forward", "exp"),
    "fully masked row": (apply_masked_softmax, {4: 0}, [4], "forward", "softmax"),
    "in place on a view": (log_in_place, {2: -1}, [2], "forward", "log"),
    "time first": (lambda h, g: (h * g).T.contiguous().log().T, {7: -1}, [7], "forward", "log"),
    "spread over the batch": (lambda h, g: h - (h * g).log().mean(0), {3: -1}, [3], "forward", "log"),
    "statistic of the batch": (lambda h, g: h / (g > 0).sum(), dict.fromkeys(range(8), 0), [], "forward", "div"),
    "balance": (lambda h, g: h * g.mean().log(), {0: 2, 1: -1, 2: -2, 5: -2, 7: -1}, [], "forward", "log"),
    "gradient hook": (divide_gradient_by_gain, {4: 0}, [4], "backward", "div"),
    "constant": (lambda h, g: h * (torch.tensor(math.nan) if g.min() < 0 else 1), {2: -1}, [2], "forward", "tensor"),
}  # fmt: skip


@pytest.mark.parametrize(("middle", "gains", "samples", "phase", "operation"), FAULT_CASES.values(), ids=FAULT_CASES)
def test_names_samples_layer_and_operation(fit_and_record, middle, gains, samples, phase, operation):
    explanation = explain(
        fit_and_record(Model(middle), create_batches(gains), accumulate_grad_batches=3), Model(middle)
    )
    assert get_findings(explanation) == (1, samples, phase, "middle", operation)
    assert f"{__file__}:" in explanation.operation
    assert explanation.operation in str(explanation)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("gain", "phase"), [(-1, "forward"), (0, "backward")])
def test_activation_checkpointing(fit_and_record, reentrant, gain, phase):
    class Checkpointed(Model):
        def compute_loss(self, x, gain):
            return checkpoint(self.middle, self.stem(x), gain, use_reentrant=reentrant).mean()

    model = Checkpointed(lambda h, g: (h * g).sqrt())
    assert get_findings(explain(fit_and_record(model, create_batches({3: gain})), model)) == (
        1,
        [3],
        phase,
        "middle",
        "sqrt",
    )


def test_code_between_layers(fit_and_record):
    class Functional(Model):
        def compute_loss(self, x, gain):
            return self.head(torch.log(self.stem(x) * gain)).mean()

    explanation = explain(fit_and_record(Functional(), create_batches({3: -1})), Functional())
    assert get_findings(explanation) == (1, [3], "forward", "", "log")
    assert explanation.operation.endswith("return self.head(torch.log(self.stem(x) * gain)).mean()")


def test_feature_dimension_is_not_reported_as_samples(fit_and_record):
    model = Model(lambda h, g: h * (g * (torch.arange(5) != 3)).sum(0).log())
    assert get_findings(explain(fit_and_record(model, create_batches({}, size=5)), model)) == (
        0,
        [],
        "forward",
        "middle",
        "log",
    )


def test_sparse_gradient(fit_and_record):
    class Sparse(Model):
        def __init__(self):
            super().__init__(lambda h, g: (h.abs() * g).sqrt())
            self.stem = nn.Embedding(2, 5, sparse=True)

        def compute_loss(self, x, gain):
            return super().compute_loss(gain[:, 0].long(), gain)

    assert get_findings(explain(fit_and_record(Sparse(), create_batches({6: 0})), Sparse())) == (
        1,
        [6],
        "backward",
        "middle",
        "sqrt",
    )


def test_nonfinite_weight(fit_and_record):
    class Embedding(Model):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(4, 3)

        def compute_loss(self, x, gain):
            return super().compute_loss(self.table(gain[:, 0].long()), gain)

    model = Embedding()
    model.table.weight.data[3] = math.nan
    explanation = explain(fit_and_record(model, create_batches({6: 3})), Embedding())
    assert get_findings(explanation) == (1, [6], "forward", "table", "embedding")
    assert "`table.weight` holds NaN" in str(explanation)


NamedTupleBatch = namedtuple("NamedTupleBatch", "x gain")


@dataclass
class DataclassBatch:
    x: torch.Tensor
    gain: torch.Tensor


@dataclass
class ValidatedBatch:
    x: torch.Tensor
    gain: torch.Tensor

    def __post_init__(self):
        assert len(self.x) == len(self.gain)


class CustomBatch:
    def __init__(self, x, gain):
        self.x = x
        self.gain = gain


BATCH_CASES = {
    "tuple": (lambda x, gain: (x, gain), lambda b: b, "batch[0]", True),
    "nested": (lambda x, gain: {"in": [x, gain], "id": list("abcdefgh")}, lambda b: b["in"], "batch['in'][0]", True),
    "ragged": (lambda x, gain: (list(x), list(gain)), lambda b: map(torch.stack, b), "batch[0][5]", True),
    "named tuple": (NamedTupleBatch, lambda b: b, "batch.x", False),
    "dataclass": (DataclassBatch, lambda b: (b.x, b.gain), "batch.x", False),
    "dataclass with code": (ValidatedBatch, lambda b: (b.x, b.gain), "batch.x", False),
    "object": (CustomBatch, lambda b: (b.x, b.gain), "batch.x", False),
    "mapping": (lambda **fields: UserDict(fields), lambda b: b.values(), "batch['x']", False),
    "numpy": (lambda x, gain: (x.numpy(), gain), lambda b: (torch.from_numpy(b[0]), b[1]), "batch[0]", False),
}


@pytest.mark.parametrize(("pack", "unpack", "field", "weights_only"), BATCH_CASES.values(), ids=BATCH_CASES)
def test_bad_input_that_the_step_overwrites(fit_and_record, pack, unpack, field, weights_only):
    class Overwriting(Model):
        def training_step(self, batch):
            x, gain = unpack(batch)
            loss = self.compute_loss(x.clone(), gain)
            x.zero_()
            return loss

    batches = create_batches({})
    batches[1]["x"][5, 1] = -math.inf
    model = Overwriting(norm=partial(nn.BatchNorm1d, 5))
    path = fit_and_record(model, [pack(**batch) for batch in batches])
    if not weights_only:
        with pytest.raises(pickle.UnpicklingError, match="weights_only=False"):
            explain(path, model)
    explanation = explain(path, model, weights_only=weights_only)
    assert get_findings(explanation) == (1, [5], "input", None, None)
    assert f"`{field}` holds -inf" in str(explanation)


def test_masked_nan_labels_are_not_reported(fit_and_record):
    class Masking(Model):
        def training_step(self, batch, batch_idx):
            has_label = batch["y"].isfinite()
            return self.compute_loss(batch["x"] + batch["y"].where(has_label, 0), batch["gain"])

    batches = [{**batch, "y": torch.tensor([[math.nan], [1.0]] * 4)} for batch in create_batches({3: -1})]
    assert get_findings(explain(fit_and_record(Masking(), batches), Masking())) == (1, [3], "forward", "middle", "log")


@pytest.mark.parametrize(
    "draw",
    [
        lambda: F.dropout(torch.ones(64, 1), 0.02),
        lambda: torch.tensor([[float(random.random() > 0.02)] for _ in range(64)]),
        lambda: torch.from_numpy(np.random.rand(64, 1) > 0.02).float(),
    ],
    ids=["torch", "python", "numpy"],
)
def test_replay_uses_the_recorded_rng_state(fit_and_record, draw):
    dropped = []

    def middle(hidden, gain):
        keep = draw()
        dropped.append((keep[:, 0] == 0).nonzero().flatten().tolist())
        return (hidden * keep).log()

    random.seed(1)
    np.random.seed(1)
    path = fit_and_record(Model(middle), create_batches({}, size=64))
    batch_idx, samples = next((index, rows) for index, rows in enumerate(dropped) if rows)
    assert get_findings(explain(path, Model(middle))) == (batch_idx, samples, "forward", "middle", "log")


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_replay_uses_the_recorded_precision(fit_and_record, precision):
    def middle(hidden, gain):
        return hidden if hidden.dtype == torch.float32 else (hidden * gain.to(hidden.dtype)).log()

    model = Model(middle)
    assert get_findings(explain(fit_and_record(Model(middle), create_batches({2: -1}), precision=precision), model))[
        :2
    ] == (1, [2])
    assert model.dtype == model.head.weight.dtype == torch.float32


def test_replay_uses_the_recorded_modes_and_frozen_parameters(fit_and_record):
    def build_model():
        return Model(lambda h, g: (h * g).sqrt() if g.min() == 0 else h * g, norm=partial(nn.Dropout, 1.0))

    model = build_model()
    model.stem.eval()
    path = fit_and_record(model, create_batches({2: 0}))
    assert explain(path, build_model().eval().requires_grad_(False)).samples == [2]
    assert InvalidBatchRecorder.load(path)["eval_modules"] == ["stem", "stem.0", "stem.1", "stem.2"]


def test_replay_preserves_the_module_and_the_rng_state(fit_and_record):
    class Stateful(Model):
        def __init__(self):
            super().__init__(norm=nn.LazyBatchNorm1d)
            self.calls = 0
            self.total = torch.zeros(())
            self.features = {}
            self.stem.register_forward_hook(lambda _, __, output, store=self.features: store.update(stem=output))

        def compute_loss(self, x, gain):
            self.calls += 1
            self.total += torch.rand(()) + random.random() + np.random.rand()
            self.stem(x)
            return self.head(self.middle(self.features["stem"], gain)).mean()

    path = fit_and_record(Stateful(), create_batches({2: -1}))
    lazy = Stateful()
    assert explain(path, lazy).samples == [2]
    assert lazy.stem[1].has_uninitialized_params()

    lazy.compute_loss(**create_batches({})[0]).backward()
    model = lazy.eval()

    def get_state():
        tensors = [*model.state_dict().values(), model.head.weight.grad, model.total, torch.get_rng_state()]
        others = model.calls, id(model.features["stem"]), model.stem.training, model._trainer, sorted(vars(model))
        return [tensor.tolist() for tensor in tensors], others, random.getstate(), np.random.get_state()[2]

    before = get_state()
    with torch.inference_mode():
        assert explain(path, model).samples == [2]
    assert get_state() == before


def test_step_that_uses_the_trainer(fit_and_record):
    class TrainerDependentModel(Model):
        def __init__(self):
            LightningModule.__init__(self)

        def configure_model(self):
            self.stem, self.middle, self.head = Model().children()

        def on_train_batch_start(self, batch, batch_idx):
            batch["gain"].neg_()

        def training_step(self, batch, batch_idx):
            trainer = self.trainer
            assert (trainer.max_epochs, trainer.num_devices, trainer.training, self.global_rank) == (3, 1, True, 0)
            loss = self.compute_loss(batch["x"], batch["gain"] if self.current_epoch == 2 else batch["gain"].abs())
            self.log("loss", self.all_gather(loss), sync_dist=True)
            self.log_dict({"lr": self.optimizers().param_groups[0]["lr"]})
            return {"loss": loss}

    batches = [{**batch, "gain": -batch["gain"]} for batch in create_batches({4: -1})]

    class UndoNegation(Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            batch["gain"].neg_()

    model = TrainerDependentModel()
    path = fit_and_record(model, batches, [UndoNegation()], max_epochs=3)
    trainer = model.trainer
    assert (
        get_findings(explain(path, TrainerDependentModel()))
        == get_findings(explain(path, model))
        == (1, [4], "forward", "middle", "log")
    )
    assert model.trainer is trainer


@pytest.mark.parametrize(("gain", "phase"), [(-1, "forward"), (0, "backward")])
def test_manual_optimization(fit_and_record, gain, phase):
    class Manual(Model):
        def __init__(self):
            super().__init__(lambda h, g: (h * g).sqrt())
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            head, stem = self.optimizers()
            with head.toggle_model():
                head.step(lambda: self.manual_backward(self.head.weight.square().sum()))
                head.zero_grad()
            self.lr_schedulers().step()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.clip_gradients(stem, 1.0)
            stem.step()
            self.zero_grad()

        def configure_optimizers(self):
            optimizers = [torch.optim.SGD(part.parameters(), lr=0.01) for part in (self.head, self.stem)]
            return optimizers, [torch.optim.lr_scheduler.StepLR(optimizers[0], 1)]

    assert get_findings(explain(fit_and_record(Manual(), create_batches({6: gain})), Manual())) == (
        1,
        [6],
        phase,
        "middle",
        "sqrt",
    )


def test_step_that_fetches_its_batch(fit_and_record):
    class Fetching(Model):
        def training_step(self, dataloader_iter):
            return self.compute_loss(**next(dataloader_iter)[0])

    model = Fetching(lambda h, g: (h * g).sqrt())
    path = fit_and_record(model, create_batches({6: 0}), accumulate_grad_batches=3)
    assert get_findings(explain(path, model)) == (1, [6], "backward", "middle", "sqrt")


def test_step_that_returns_none(fit_and_record):
    class NoneReturningModel(Model):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return loss if loss.isfinite() and batch["gain"].max() < 2 else None

    path = fit_and_record(NoneReturningModel(), create_batches({3: -1}))
    assert get_findings(explain(path, NoneReturningModel())) == (1, [3], "forward", "middle", "log")
    path.unlink()
    assert explain(fit_and_record(NoneReturningModel(), create_batches({3: 2})), NoneReturningModel()) is None


def test_only_the_failing_rank_has_an_explanation(tmp_path):
    def build_model():
        return Model(lambda h, g: (h * g).sqrt())

    def fit_rank():
        trainer = create_test_trainer(2, accumulate_grad_batches=3, callbacks=InvalidBatchRecorder(tmp_path))
        trainer.fit(build_model(), DataLoader(create_batches({5: 0} if trainer.local_rank else {}), batch_size=None))

    run_on_ranks(2, fit_rank)
    passing, failing = (explain(path, build_model()) for path in sorted(tmp_path.glob("*.pt")))
    assert passing is None
    assert get_findings(failing) == (1, [5], "backward", "middle", "sqrt")


def test_record_without_weights(fit_and_record):
    model = Model()
    model.large = nn.Parameter(torch.zeros(10**5))
    explanation = explain(fit_and_record(model, create_batches({1: -1}), max_bytes=50_000), Model())
    assert get_findings(explanation) == (1, [1], "forward", "middle", "log")
    assert "own weights were used" in str(explanation)


class AdapterModel(Model):
    """Its loss is NaN only with a negative `adapter`. The frozen backbone is a tied parameter or a buffer."""

    def __init__(self, backbone_kind, adapter=1.0):
        super().__init__(norm=partial(nn.BatchNorm1d, 5))
        self.requires_grad_(False)
        self.adapter = nn.Parameter(torch.tensor(adapter))
        if backbone_kind == "buffer":
            self.register_buffer("backbone", torch.zeros(10**5))
        else:
            self.backbone = nn.Parameter(torch.zeros(10**5), requires_grad=False)
            self.tied_backbone = self.backbone

    def compute_loss(self, x, gain):
        return super().compute_loss(x, gain * self.adapter)


@pytest.mark.parametrize("backbone_kind", ["parameter", "buffer"])
def test_record_above_max_bytes_keeps_the_trainable_parameters(fit_and_record, backbone_kind):
    path = fit_and_record(AdapterModel(backbone_kind, adapter=-1.0), create_batches({}), max_bytes=50_000)
    record = InvalidBatchRecorder.load(path)
    statistics = {f"stem.1.{name}" for name in ("running_mean", "running_var", "num_batches_tracked")}
    assert record["state_dict"] is None
    assert set(record["partial_state_dict"]) == {"adapter", *(statistics if backbone_kind == "parameter" else ())}

    model = AdapterModel(backbone_kind)
    explanation = explain(path, model)
    assert get_findings(explanation)[2:] == ("forward", "middle", "log")
    assert "weights that are not trained" in str(explanation)
    assert model.adapter == 1
    with pytest.raises(ValueError, match="do not fit.*adapter"):
        explain(path, Model(norm=partial(nn.BatchNorm1d, 5)))


def test_unavailable_device_falls_back_to_the_cpu(fit_and_record):
    path = fit_and_record(Model(), create_batches({1: -1}))
    torch.save({**torch.load(path), "device": "hpu:3"}, path)
    assert "The run was on `hpu`" in str(explain(path, Model()))


def test_fixed_or_wrong_module(fit_and_record):
    path = fit_and_record(Model(), create_batches({1: -1}))
    assert explain(path, Model(lambda h, g: h)) is None
    with pytest.raises(TypeError, match="needs an instance"):
        explain(path, Model)
    with pytest.raises(ValueError, match="do not fit"):
        explain(path, Model(norm=partial(nn.LayerNorm, 5)))
    with pytest.raises(RuntimeError, match="which the recorded step did not"):
        explain(path, Model(lambda h, g: h.missing))


def test_record_without_its_batch(fit_and_record):
    with pytest.raises(ValueError, match="batch was omitted.*max_bytes"):
        explain(fit_and_record(Model(), create_batches({1: -1}, size=5000), max_bytes=50_000), Model())


def look_up(hidden, gain):
    return hidden * F.embedding(gain.long(), torch.ones(2, 1))[..., 0]


def look_up_in_backward(hidden, gain):
    hidden = hidden * 2
    hidden.register_hook(lambda gradient: look_up(gradient, gain))
    return hidden


@pytest.mark.parametrize(("middle", "phase"), [(look_up, "forward"), (look_up_in_backward, "backward")])
def test_exception(fit_and_record, middle, phase):
    policy = InvalidLossPolicy("never_skip", catch=(IndexError,))
    explanation = explain(
        fit_and_record(Model(middle), create_batches({4: 7}), invalid_loss_strategy=policy), Model(middle)
    )
    assert get_findings(explanation)[:4] == (1, [4], phase, "middle")
    assert "IndexError" in str(explanation)
    assert "F.embedding" in explanation.operation


def test_failed_fetch(fit_and_record):
    class Unreadable(list):
        def __getitem__(self, index):
            if index == 1:
                raise OSError("bad sector")
            return super().__getitem__(index)

    policy = InvalidLossPolicy("never_skip", catch=(OSError,))
    explanation = explain(
        fit_and_record(Model(), Unreadable(create_batches({})), invalid_loss_strategy=policy), Model()
    )
    assert get_findings(explanation) == (1, [], "input", None, None)
    assert "OSError: bad sector" in str(explanation)


def scale_gradient(hidden, gain):
    """Has the value of `hidden`, and `gain` times its slope."""
    return hidden.detach() + (hidden - hidden.detach()) * gain


@pytest.mark.parametrize("gains", [{2: 1000}, {1: 1000, 6: 2000}, dict.fromkeys(range(8), 1000)])
@pytest.mark.parametrize(
    ("middle", "phase", "layer"),
    [(torch.mul, "forward", None), (scale_gradient, "backward", "stem.0")],
    ids=["loss", "gradient"],
)
def test_spike(fit_and_record, middle, phase, layer, gains):
    class ZeroLearningRateModel(Model):
        def configure_optimizers(self):
            nn.init.ones_(self.head.weight)
            return torch.optim.SGD(self.parameters(), lr=0)

    batches = create_batches(gains)
    policy = InvalidLossPolicy("never_skip", spike_sigma=20)
    batches = [batches[0], batches[2]] * 33 + batches[1:]
    path = fit_and_record(
        ZeroLearningRateModel(middle), batches, invalid_loss_strategy=policy, accumulate_grad_batches=2
    )
    samples = sorted(gains) if len(gains) < 8 else []
    assert get_findings(explain(path, Model(middle))) == (66, samples, phase, layer, None)
    if middle is scale_gradient:
        assert explain(path, Model(lambda h, g: h)) is None
