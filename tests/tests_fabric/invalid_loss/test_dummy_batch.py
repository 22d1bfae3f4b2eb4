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
import torch

from lightning.fabric.invalid_loss.dummy_batch import _shallow_copy


def test_shallow_copy_has_its_own_containers_and_no_graph():
    batch = {"labels": torch.ones(2), "inputs": [torch.ones(2, requires_grad=True) * 2]}
    dummy_batch = _shallow_copy(batch)
    labels = batch.pop("labels")
    hidden = batch["inputs"].pop()
    assert dummy_batch["labels"] is labels
    (copy,) = dummy_batch["inputs"]
    assert (copy.data_ptr(), copy.grad_fn, copy.requires_grad) == (hidden.data_ptr(), None, True)
