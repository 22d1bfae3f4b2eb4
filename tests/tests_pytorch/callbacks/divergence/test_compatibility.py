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
"""Files that release 2.6.6+invalidloss.4 wrote still load.

Both hold `DivergenceRollback(every_n_steps=10, max_rollbacks=5, lr_factor=0.25)` after two rollbacks to one snapshot.
"""

import pickle
from pathlib import Path

import pytest
import torch

from lightning.pytorch.callbacks import DivergenceRollback
from tests_pytorch.helpers.divergence import Classifier, fit_classifier, get_rollback_count
from tests_pytorch.helpers.ranks import create_test_trainer

RELEASE_DIRECTORY = Path(__file__).parent / "release_4"
EXPECTED_STATE = {"lr_scale": 0.25, "first_loss": 1.0754538774490356}


@pytest.mark.filterwarnings("ignore:The run has diverged")
def test_pickled_callback_loads_and_rolls_back():
    callback = pickle.loads((RELEASE_DIRECTORY / "callback.pkl").read_bytes())
    assert (callback.every_n_steps, callback.max_rollbacks, callback.lr_factor) == (10, 5, 0.25)
    assert callback.state_dict() == EXPECTED_STATE
    assert vars(callback).keys() == vars(DivergenceRollback()).keys()

    module = fit_classifier(Classifier, 3, callback, attributes={"spike_steps": (45,)})
    assert get_rollback_count(module) == 1


def test_callback_state_loads_from_a_checkpoint(tmp_path):
    path = tmp_path / "earlier.ckpt"
    fit_classifier(Classifier, 1).trainer.save_checkpoint(path)
    checkpoint = torch.load(path)
    checkpoint["callbacks"] = torch.load(RELEASE_DIRECTORY / "callback_states.pt")
    torch.save(checkpoint, path)

    callback = DivergenceRollback()
    create_test_trainer(1, max_epochs=2, callbacks=[callback]).fit(Classifier(), ckpt_path=path)
    assert callback.state_dict() == EXPECTED_STATE
