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
"""Only the writer of the ``Trainer``'s ``CSVLogger`` defers the replacement of an existing ``metrics.csv``."""

import pytest

from lightning.fabric.loggers import CSVLogger as FabricCSVLogger
from lightning.pytorch.loggers import CSVLogger


@pytest.fixture
def metrics_path(tmp_path):
    path = tmp_path / "version_0" / "metrics.csv"
    path.parent.mkdir()
    path.write_text("loss,step\n1,0\n")
    return path


def test_fabric_logger_removes_existing_file_when_writer_is_created(tmp_path, metrics_path):
    with pytest.warns(UserWarning, match="exists and is not empty"):
        FabricCSVLogger(tmp_path, name="", version=0).log_metrics({"loss": 2}, step=0)
    assert not metrics_path.exists()


def test_trainer_logger_replaces_existing_file_at_first_row(tmp_path, metrics_path):
    logger = CSVLogger(tmp_path, name="", version=0)
    logger.save()
    assert metrics_path.read_text().split() == ["loss,step", "1,0"]

    logger.log_metrics({"loss": 2}, step=0)
    with pytest.warns(UserWarning, match="exists and is not empty"):
        logger.save()
    logger.log_metrics({"loss": 3}, step=1)
    logger.save()
    assert metrics_path.read_text().split() == ["loss,step", "2,0", "3,1"]
