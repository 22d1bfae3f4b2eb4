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

import pytest
import torch

from lightning.fabric import Fabric
from lightning.pytorch.utilities import InvalidLossPolicy
from lightning.pytorch.utilities.exceptions import InvalidLossError, MisconfigurationException
from tests_pytorch.helpers.faults import FaultSchedule, assert_results_match, compute_reference, fit_schedule
from tests_pytorch.helpers.ranks import create_test_trainer

VARIABLE = "LT_INVALID_LOSS_STRATEGY"
FAULTS = {(0, 1): "nan_input"}


@pytest.mark.parametrize(
    ("text", "setting"),
    [
        ("", None),
        (" never_skip ", "never_skip"),
        ("off", "off"),
        ("\n  strategy: raise\n  evaluation: true\n", InvalidLossPolicy("raise", evaluation=True)),
        ("{strategy: off}", InvalidLossPolicy("off")),
        (
            "strategy: raise\nspike_sigma: 1e3\nmax_consecutive_skips: null",
            InvalidLossPolicy("raise", spike_sigma=1000, max_consecutive_skips=None),
        ),
        (
            "{catch: [builtins.OSError, KeyError, torch.cuda.OutOfMemoryError], bad_samples: drop}",
            InvalidLossPolicy(catch=(OSError, KeyError, torch.cuda.OutOfMemoryError), bad_samples="drop"),
        ),
    ],
)
def test_valid_values_are_parsed(text, setting, monkeypatch):
    monkeypatch.setenv(VARIABLE, text)
    assert create_test_trainer(1)._invalid_loss_connector.setting == setting


@pytest.mark.parametrize("create", [lambda: create_test_trainer(1), Fabric])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("sometimes", "Choose one of"),
        ("[raise]", "Choose one of"),
        ("{strategy: raise", "while parsing"),
        ("{strategy:raise}", "'strategy:raise' is not one of the keys"),
        ("{catch: [builtins.Mistake]}", "Mistake"),
        ("{bad_samples: skip}", "Use 'drop', 'replace' or `None`"),
        ("{outage_seconds: -1}", "a number of at least 0"),
    ],
)
def test_invalid_value_raises_in_constructor(create, text, cause, monkeypatch):
    monkeypatch.setenv(VARIABLE, text)
    with pytest.raises(MisconfigurationException, match=f"{VARIABLE}.*{cause}"):
        create()


def test_an_option_that_fabric_lacks_names_the_variable(monkeypatch):
    monkeypatch.setenv(VARIABLE, "{evaluation: true}")
    with pytest.raises(MisconfigurationException, match=f"{VARIABLE}.*needs the loops of the `Trainer`"):
        Fabric()


def test_precedence_is_argument_then_environment_then_module(monkeypatch, caplog):
    for name in ("lightning.fabric", "lightning.pytorch"):
        monkeypatch.setattr(logging.getLogger(name), "handlers", [caplog.handler])
        monkeypatch.setattr(logging.getLogger(name), "propagate", False)
    monkeypatch.setenv(VARIABLE, "never_skip")
    result = fit_schedule(FaultSchedule("raise", FAULTS, world_size=1, window_size=2))
    assert_results_match([result], compute_reference(FaultSchedule("never_skip", FAULTS, world_size=1, window_size=2)))
    with pytest.raises(InvalidLossError):
        fit_schedule(FaultSchedule(None, FAULTS, world_size=1), invalid_loss_strategy="raise")
    assert Fabric(invalid_loss_strategy="off")._invalid_loss_guard is None
    assert caplog.text.count(f"Using `{VARIABLE}=never_skip` from the environment") == 1
    assert Fabric()._invalid_loss_guard.policy == InvalidLossPolicy("never_skip")
