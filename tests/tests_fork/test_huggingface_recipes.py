"""Runs the recipes of `docs/huggingface.md` that need neither `transformers` nor a download."""

import copy
import io
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from tests_fork.test_docs import execute_snippets, read_snippet
from tests_pytorch.helpers.ranks import create_test_trainer, run_on_ranks

datasets = pytest.importorskip("datasets")

PAGE = "docs/huggingface.md"


class BigramModel(torch.nn.Embedding):
    """Has the interface of a causal language model of `transformers`."""

    def forward(self, input_ids, labels):
        logits = super().forward(input_ids[:, :-1])
        return SimpleNamespace(loss=torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels[:, 1:]))


def test_language_model_gets_the_mean_gradient_over_tokens():
    input_ids = torch.randint(5, (3, 6))
    labels = input_ids.clone()
    labels[1, :4] = -100
    labels[2] = -100
    model = BigramModel(5, 5)
    reference = copy.deepcopy(model)
    reference(input_ids, labels).loss.backward()
    gradients = []

    class GradientRecorder(execute_snippets(read_snippet(PAGE, "class CausalLanguageModel"))["CausalLanguageModel"]):
        def on_before_optimizer_step(self, optimizer):
            gradients.append(self.model.weight.grad.to("cpu", copy=True))

    def job():
        trainer = create_test_trainer(1, accumulate_grad_batches=3, invalid_loss_strategy="never_skip")
        rows = [{"input_ids": input_ids[index], "labels": labels[index]} for index in range(3)]
        trainer.fit(GradientRecorder(model), DataLoader(rows))
        torch.testing.assert_close(gradients, [reference.weight.grad])
        return dict(trainer.invalid_loss_stats.by_reason)

    assert run_on_ranks(1, job) == [{"zero_weight": 1}]


class RowRecorder(LightningModule):
    def __init__(self, stream=None):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)
        self.stream = stream
        self.batches = []

    def training_step(self, batch, batch_idx):
        self.batches.append(batch["row_id"].tolist())
        return self.net(batch["row_id"].float().unsqueeze(1)).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


@pytest.mark.slow
def test_stream_resumes_exactly(tmp_path):
    namespace = execute_snippets(read_snippet(PAGE, "split_dataset_by_node"))
    hooks = {name: namespace[name] for name in ("train_dataloader", "on_train_epoch_start")}
    model_class = type("StreamingModel", (RowRecorder,), hooks)

    def collect_batches(ckpt_path=None, **options):
        model = model_class(datasets.Dataset.from_dict({"row_id": range(128)}).to_iterable_dataset(num_shards=4))
        create_test_trainer(1, max_epochs=2, **options).fit(model, ckpt_path=ckpt_path)
        return model.batches

    def job():
        checkpoint = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
        epoch_checkpoint = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
        expected = collect_batches(callbacks=[checkpoint, epoch_checkpoint], enable_checkpointing=True)
        return expected, [collect_batches(tmp_path / f"{name}.ckpt") for name in ("step=4", "epoch=0", "step=6")]

    [(expected, resumed)] = run_on_ranks(1, job)
    assert expected[:4] != expected[4:]
    assert resumed == [expected[4:], expected[4:], expected[6:]]


@pytest.fixture
def image_dataset():
    """Has six rows, of which row 2 cannot be decoded."""
    buffer = io.BytesIO()
    pytest.importorskip("PIL.Image").new("RGB", (2, 2)).save(buffer, "PNG")
    images = [{"bytes": b"corrupt" if index == 2 else buffer.getvalue(), "path": f"{index}.png"} for index in range(6)]
    return datasets.Dataset.from_dict({"image": images, "row_id": range(6)}).cast_column("image", datasets.Image())


def test_corrupt_image_in_a_map_style_dataset(image_dataset):
    policy = execute_snippets(read_snippet(PAGE, "image_policy ="))["image_policy"]

    def job():
        model = RowRecorder()
        loader = DataLoader(image_dataset.with_format("torch"), batch_size=3)
        create_test_trainer(1, invalid_loss_strategy=policy).fit(model, loader)
        return model.batches

    assert run_on_ranks(1, job) == [[[0, 1], [3, 4, 5]]]


def test_corrupt_image_in_a_stream(image_dataset):
    skip_corrupt_images = execute_snippets(read_snippet(PAGE, "def skip_corrupt_images"))["skip_corrupt_images"]
    with pytest.warns(UserWarning, match=r"Leaving out the image 2\.png"):
        row_ids = [row["row_id"] for row in skip_corrupt_images(image_dataset.to_iterable_dataset())]
    assert row_ids == [0, 1, 3, 4, 5]
