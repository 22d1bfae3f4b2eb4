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
import pytest
from torch.utils.data import DataLoader

from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset


class FailingDataLoader(DataLoader):
    def __iter__(self):
        raise ValueError("cannot start the workers")


def test_error_from_iter_reaches_the_caller(tmp_path):
    trainer = Trainer(default_root_dir=tmp_path, accelerator="cpu", fast_dev_run=True)
    with pytest.raises(ValueError, match="cannot start the workers"):
        trainer.fit(BoringModel(), FailingDataLoader(RandomDataset(32, 2)))
