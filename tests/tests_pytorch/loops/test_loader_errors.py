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
"""An error from `iter(dataloader)` reaches the caller."""

import pickle

import pytest

from lightning.pytorch.demos.boring_classes import BoringModel
from tests_pytorch.helpers.ranks import create_test_trainer


class FailingLoader:
    def __iter__(self):
        raise pickle.PicklingError("cannot pickle `collate_fn`")

    def __len__(self):
        return 2


@pytest.mark.parametrize(
    ("method_name", "argument_name"),
    [("fit", "train_dataloaders"), ("fit", "val_dataloaders"), ("validate", "dataloaders"), ("predict", "dataloaders")],
)
def test_teardown_does_not_replace_the_error(method_name, argument_name):
    with pytest.raises(pickle.PicklingError, match="collate_fn"):
        getattr(create_test_trainer(1), method_name)(BoringModel(), **{argument_name: FailingLoader()})
