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
"""A checkpoint that an earlier release has written resumes exactly.

`version_1.ckpt` is the sixth checkpoint of `create_job(...).fit(save_in="on_train_batch_end")` on two ranks, from the
release that introduced the format. Do not generate it again.
"""

import random
from pathlib import Path

import pytest
import torch

from lightning.pytorch.utilities import CombinedLoader
from tests_pytorch.helpers.resuming import Job, RowDataset, ValidatingModel, create_shuffled_loader

STORED_CHECKPOINT = Path(__file__).with_name("version_1.ckpt")


class CountingStream:
    """Has a state and no length."""

    def __init__(self, rank):
        self.rank = rank
        self.count = 0

    def __iter__(self):
        while True:
            self.count += 1
            yield torch.tensor([100 * self.rank + self.count]), torch.rand(1, 3)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class PortableModule(ValidatingModel):
    """Draws only random numbers that are the same on all platforms."""

    def compute_loss(self, batch):
        self.events.append(("train", self.current_epoch, [indices.tolist() for indices, _ in batch.values()]))
        rows = torch.cat([rows for _, rows in batch.values()])
        return (self(rows) - random.random() - torch.rand(()).item()).pow(2).mean()

    def validation_step(self, batch):
        self.log("error", self(batch).abs().mean() + torch.rand(()).item(), sync_dist=True)


def create_job(output_directory):
    def create_loaders(rank):
        return CombinedLoader(
            {"rows": create_shuffled_loader(dataset=RowDataset(24)), "stream": CountingStream(rank)}, "min_size"
        )

    return Job(output_directory, create_loaders, PortableModule, world_size=2, options={"val_check_interval": 2})


@pytest.mark.parametrize("removed_keys", [(), ("frozen", "plateaus")], ids=["all keys", "required keys"])
def test_version_1_resumes_exactly(tmp_path, removed_keys):
    checkpoint = torch.load(STORED_CHECKPOINT, weights_only=True)
    assert "checksum" not in checkpoint["loops"]["resume"]
    for state in checkpoint["loops"]["resume"]["ranks"]:
        for key in removed_keys:
            del state[key]
    torch.save(checkpoint, tmp_path / "stored.ckpt")

    job = create_job(tmp_path)
    for result, expected in zip(job.fit(tmp_path / "stored.ckpt"), job.fit()):
        assert result.events == expected.events[8:]
        assert result.state["weights"][0] == pytest.approx(expected.state["weights"][0], rel=1e-5)
        assert not result.inexact_resume_warnings
