"""Runs the recipes for streams in `docs/data.md` on damaged shards. Each is skipped without its library."""

import io
import tarfile

import numpy as np
import pytest
import torch

from lightning.pytorch import LightningModule
from tests_fork.test_docs import execute_snippets, read_snippet
from tests_pytorch.helpers.ranks import create_test_trainer, run_on_ranks


class SampleRecorder(LightningModule):
    def __init__(self, create_loader):
        super().__init__()
        self.net = torch.nn.Linear(2, 1)
        self.train_dataloader = create_loader
        self.seen = []

    def training_step(self, batch, batch_idx):
        inputs, sample_ids = batch
        self.seen += sample_ids.tolist()
        return {"loss": self.net(inputs).mean(), "loss_weight": len(inputs)}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def get_trained_sample_ids(fragment, *arguments):
    """Returns the IDs of the samples that two ranks with two workers each have trained on."""

    def job():
        namespace = execute_snippets(
            read_snippet("docs/data.md", "stream_policy ="), read_snippet("docs/data.md", fragment)
        )
        model = SampleRecorder(lambda: namespace["make_loader"](*arguments, batch_size=3, num_workers=2))
        create_test_trainer(2, invalid_loss_strategy=namespace["stream_policy"]).fit(model)
        return model.seen

    return sorted(sample_id for seen in run_on_ranks(2, job) for sample_id in seen)


def encode_sample(sample_id, corrupt):
    np.save(buffer := io.BytesIO(), np.full(2, sample_id, dtype=np.float32))
    return buffer.getvalue()[: 20 if sample_id in corrupt else None]


@pytest.mark.slow
def test_webdataset(tmp_path):
    pytest.importorskip("webdataset")
    shards = [tmp_path / f"{shard}.tar" for shard in range(8)]
    for shard, path in enumerate(shards):
        with tarfile.open(path, "w") as archive:
            for sample_id in range(6 * shard, 6 * shard + 6):
                files = {"npy": encode_sample(sample_id, {1, 40})} | (
                    {} if sample_id == 44 else {"cls": b"%d" % sample_id}
                )
                for suffix, content in files.items():
                    member = tarfile.TarInfo(f"{sample_id}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    shards[1].unlink()
    shards[2].write_bytes(b"no archive" * 200)
    shards[3].write_bytes(shards[3].read_bytes()[: 3 * 2048 + 600])  # inside the fourth sample
    lost = {1, 40, 44, *range(6, 18), *range(21, 24)}
    assert get_trained_sample_ids("import webdataset", list(map(str, shards))) == sorted(set(range(48)) - lost)


@pytest.mark.slow
def test_litdata(tmp_path):
    cache = pytest.importorskip("litdata.streaming").Cache(str(tmp_path), chunk_size=6)
    for sample_id in range(48):
        cache[sample_id] = encode_sample(sample_id, {1, 40}), sample_id
    cache.done()
    cache.merge()
    chunk = tmp_path / "chunk-0-2.bin"
    chunk.write_bytes(b"\xff" * chunk.stat().st_size)

    def decode(sample):
        return np.load(io.BytesIO(sample[0])), sample[1]

    assert get_trained_sample_ids("import litdata", str(tmp_path), decode) == sorted(
        set(range(48)) - {1, 40, *range(12, 18)}
    )
