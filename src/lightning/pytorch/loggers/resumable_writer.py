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
"""The base class of the writer of the ``Trainer``'s ``CSVLogger``, which can continue an existing ``metrics.csv``."""

import csv

from typing_extensions import override

from lightning.fabric.loggers.csv_logs import _ExperimentWriter


class _ResumableExperimentWriter(_ExperimentWriter):
    """Replaces an existing ``metrics.csv`` when it writes its first row, instead of when it is created.

    A program can create the writer before ``Trainer.fit`` knows whether it resumes.

    """

    _has_earlier_files = False

    def keep_existing_rows(self) -> None:
        """Makes the writer append to the existing file. Has no effect once that file has been replaced."""
        if not self._has_earlier_files:
            return
        self._has_earlier_files = False
        if self._fs.isfile(self.metrics_file_path):
            with self._fs.open(self.metrics_file_path, "r", newline="") as file:
                self.metrics_keys = next(csv.reader(file), [])

    @override
    def save(self) -> None:
        if self.metrics and self._has_earlier_files:
            self._has_earlier_files = False
            super()._check_log_dir_exists()
        super().save()

    @override
    def _check_log_dir_exists(self) -> None:
        self._has_earlier_files = self._fs.exists(self.log_dir) and bool(self._fs.listdir(self.log_dir))
