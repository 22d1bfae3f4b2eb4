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
"""A setting means the same in the environment, in a file and on the command line."""

import pickle
from pathlib import Path

import pytest
import torch

from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.utilities import InvalidLossPolicy, InvalidLossStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tests_pytorch.helpers.ranks import create_test_trainer

pytest.importorskip("jsonargparse")

OPTION = "--trainer.invalid_loss_strategy"


@pytest.fixture(autouse=True)
def use_temporary_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["train.py"])


def write_config(text, name="mine.yaml"):
    Path(name).write_text(f"trainer:\n  invalid_loss_strategy: {text}\n")
    return f"--config={name}"


def parse_cli_setting(*arguments, **options):
    """Returns the trainer's setting, which the saved config has to give again."""
    options |= {"run": False, "seed_everything_default": False}
    cli = LightningCLI(BoringModel, args=list(arguments), **options)
    cli.parser.save(cli.config, "saved.yaml", skip_none=False, overwrite=True)
    reloaded_cli = LightningCLI(BoringModel, args=["--config=saved.yaml"], **options)
    assert reloaded_cli.trainer._invalid_loss_connector.setting == cli.trainer._invalid_loss_connector.setting
    return cli.trainer._invalid_loss_connector.setting


@pytest.fixture(params=["variable", "file", "command line"])
def read(request, monkeypatch):
    def read(text):
        if request.param == "variable":
            monkeypatch.setenv("LT_INVALID_LOSS_STRATEGY", text)
            return create_test_trainer(1)._invalid_loss_connector.setting
        return parse_cli_setting(write_config(text) if request.param == "file" else f"{OPTION}={text}")

    return read


@pytest.mark.parametrize(
    ("text", "setting"),
    [
        ("off", "off"),
        ("false", "off"),
        ("None", None),
        ("null", None),
        ("{strategy: off}", InvalidLossPolicy("off")),
        ("{max_consecutive_skips: None, bad_samples: none}", InvalidLossPolicy(max_consecutive_skips=None)),
        ("{strategy: raise, bad_samples: off, spike_sigma: off, catch: None}", InvalidLossPolicy("raise")),
        (
            "{max_consecutive_skips: 1e3, evaluation: on}",
            InvalidLossPolicy(max_consecutive_skips=1000, evaluation=True),
        ),
        ("{bad_samples: drop, read_timeout: 1e2}", InvalidLossPolicy(bad_samples="drop", read_timeout=100)),
        ("{bad_samples: drop, read_timeout: off}", InvalidLossPolicy(bad_samples="drop")),
        ("{catch: OSError}", InvalidLossPolicy(catch=(OSError,))),
        (
            "{catch: [KeyError, torch.cuda.OutOfMemoryError]}",
            InvalidLossPolicy(catch=(KeyError, torch.cuda.OutOfMemoryError)),
        ),
    ],
)
def test_accepted_values(read, text, setting):
    assert read(text) == setting


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{strategy: never_skip, bad_samples}", "bad_samples` has no value"),
        ("{max_consecutive_skips: }", "max_consecutive_skips` has no value"),
        ("none", "Choose one of"),
        ("on", "Choose one of"),
        ("{max_consecutive_skips: off}", "max_consecutive_skips"),
        ("{bad_samples: on}", "bad_samples"),
    ],
)
def test_rejected_values(read, text, cause, capsys):
    with pytest.raises((MisconfigurationException, SystemExit)) as caught:
        read(text)
    assert cause in (capsys.readouterr().err.partition("error:")[2] or str(caught.value))


def test_the_setting_itself_needs_a_value(capsys):
    with pytest.raises(SystemExit):
        parse_cli_setting(write_config(""))
    assert "`trainer.invalid_loss_strategy` has no value" in capsys.readouterr().err


@pytest.mark.parametrize("first", ["never_skip", "{strategy: never_skip}"])
def test_options_keep_the_strategy_that_came_before(first):
    expected_policy = InvalidLossPolicy("never_skip", spike_sigma=6)
    assert parse_cli_setting(write_config(first), f"{OPTION}.spike_sigma=6") == expected_policy
    assert parse_cli_setting(write_config(first), f"{OPTION}={{spike_sigma: 6}}") == expected_policy
    assert parse_cli_setting(write_config(first), write_config("{spike_sigma: 6}", "second.yaml")) == expected_policy
    assert parse_cli_setting(f"{OPTION}={first}", f"{OPTION}.spike_sigma=6") == expected_policy
    assert parse_cli_setting(write_config(first), f"{OPTION}.strategy=off") == InvalidLossPolicy("off")
    assert parse_cli_setting(write_config(first), f"{OPTION}=raise") == "raise"


@pytest.mark.parametrize("default", ["never_skip", InvalidLossStrategy.NEVER_SKIP, InvalidLossPolicy("never_skip")])
def test_options_keep_the_programs_default(default):
    for argument in (f"{OPTION}.spike_sigma=6", write_config("{spike_sigma: 6}")):
        setting = parse_cli_setting(argument, trainer_defaults={"invalid_loss_strategy": default})
        assert setting == InvalidLossPolicy("never_skip", spike_sigma=6)


def test_read_timeout_may_precede_bad_samples_on_the_command_line():
    setting = parse_cli_setting(f"{OPTION}.read_timeout=0.5", f"{OPTION}.bad_samples=replace")
    assert setting == InvalidLossPolicy(bad_samples="replace", read_timeout=0.5)


def test_single_options_on_the_command_line():
    arguments = [f"{OPTION}.{text}" for text in ("bad_samples=off", "max_consecutive_skips=None", "catch=OSError")]
    assert parse_cli_setting(
        write_config("{strategy: raise, bad_samples: drop, spike_sigma: 6}"), *arguments
    ) == InvalidLossPolicy("raise", max_consecutive_skips=None, catch=(OSError,), spike_sigma=6)


@pytest.mark.parametrize("before", [True, False])
def test_subcommands_and_the_config_that_fit_saves(before):
    def fit(*arguments):
        defaults = {"max_steps": 1, "accelerator": "cpu", "enable_progress_bar": False, "enable_checkpointing": False}
        return LightningCLI(BoringModel, args=list(arguments), trainer_defaults=defaults, seed_everything_default=False)

    Path("all.yaml").write_text("fit: {trainer: {invalid_loss_strategy: never_skip}}")
    cli = fit(
        *(["--config=all.yaml", "fit"] if before else ["fit", write_config("never_skip")]), f"{OPTION}.spike_sigma=6"
    )
    reloaded_cli = fit("fit", f"--config={cli.trainer.log_dir}/config.yaml")
    for parsed_cli in (cli, reloaded_cli):
        assert parsed_cli.trainer._invalid_loss_connector.setting == InvalidLossPolicy("never_skip", spike_sigma=6)


class Model(BoringModel):
    def __init__(self, invalid_loss_strategy: InvalidLossPolicy | str = "raise"):
        super().__init__()
        self.invalid_loss_strategy = invalid_loss_strategy


def test_the_modules_own_argument():
    Path("model.yaml").write_text("model: {invalid_loss_strategy: off}")
    options = {"run": False, "seed_everything_default": False}
    assert LightningCLI(Model, args=["--config=model.yaml"], **options).model.invalid_loss_strategy == "off"
    cli = LightningCLI(Model, args=["--model.invalid_loss_strategy.spike_sigma=6"], **options)
    assert cli.model.invalid_loss_strategy == InvalidLossPolicy("raise", spike_sigma=6)


def test_the_parser_can_be_sent_to_spawned_ranks():
    cli = LightningCLI(BoringModel, args=[], run=False, seed_everything_default=False)
    parser = pickle.loads(pickle.dumps(cli.parser))
    assert parser.parse_args([write_config("off")]).trainer.invalid_loss_strategy == "off"
