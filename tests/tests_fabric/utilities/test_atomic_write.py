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
"""An interrupted save keeps the previous checkpoint, wherever the temporary directory is."""

import errno
import multiprocessing
import os
import signal
import stat
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import pytest
import torch

from lightning.fabric.plugins import TorchCheckpointIO
from lightning.fabric.utilities.atomic_write import _create_temporary_path, _write_atomically
from lightning.fabric.utilities.checkpoint_leftovers import _is_backup
from tests_fabric.helpers.bucket import register_bucket

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs its signals, limits and named pipes")


def save_value(path, value):
    TorchCheckpointIO().save_checkpoint({"weights": torch.full((1000,), value)}, path)


def load_value(path):
    return torch.load(path, weights_only=True)["weights"].unique().tolist()


def get_forked_exit_code(job):
    (process := multiprocessing.get_context("fork").Process(target=job, daemon=True)).start()
    process.join(60)
    return process.exitcode


@pytest.mark.parametrize("ending", ["killed", "no space"])
@pytest.mark.parametrize("name", ["last.ckpt", "new.ckpt"])
def test_interrupted_save_keeps_the_previous_file(tmp_path, name, ending):
    """The directory acts as a separate file system, on which the kernel stops a write at half of the file."""
    save_value(tmp_path / "last.ckpt", 1.0)

    def job():
        import resource

        def enforce_file_system_limits(event, arguments):
            is_inside = [str(path).startswith(str(tmp_path)) for path in arguments[:2]]
            if event == "os.rename" and is_inside[0] != is_inside[1]:
                raise OSError(errno.EXDEV, "Invalid cross-device link")
            if event == "open" and is_inside[0]:
                resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if ending == "killed" else signal.SIG_IGN)
        sys.addaudithook(enforce_file_system_limits)
        try:
            save_value(tmp_path / name, 2.0)
        except OSError as error:
            os._exit(error.errno)

    assert get_forked_exit_code(job) == (-signal.SIGXFSZ if ending == "killed" else errno.EFBIG)
    assert load_value(tmp_path / "last.ckpt") == [1]
    file_names = [entry for entry in os.listdir(tmp_path) if ending == "no space" or not entry.startswith(".")]
    assert file_names == ["last.ckpt"]


def test_local_file_is_written_without_a_copy_in_memory(tmp_path):
    checkpoint = {"weights": torch.empty(2**22)}
    tracemalloc.start()
    try:
        TorchCheckpointIO().save_checkpoint(checkpoint, tmp_path / "last.ckpt")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < checkpoint["weights"].nbytes / 2


def test_failed_write_inside_a_tensor_raises_the_os_error(tmp_path):
    def save_beyond_the_size_limit():
        import resource

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        with pytest.raises(OSError, match="File too large"):
            TorchCheckpointIO().save_checkpoint({"weights": torch.empty(2**20)}, tmp_path / "last.ckpt")

    assert get_forked_exit_code(save_beyond_the_size_limit) == 0
    assert os.listdir(tmp_path) == []


def test_pickling_error_keeps_the_previous_file_and_its_own_type(tmp_path):
    class Unpicklable:
        def __reduce__(self):
            raise RuntimeError("not picklable")

    save_value(tmp_path / "last.ckpt", 1.0)
    try:
        raise OSError("the error that has ended the run")
    except OSError:
        with pytest.raises(RuntimeError, match="not picklable"):
            TorchCheckpointIO().save_checkpoint({"value": Unpicklable()}, tmp_path / "last.ckpt")
    assert os.listdir(tmp_path) == ["last.ckpt"]
    assert load_value(tmp_path / "last.ckpt") == [1]


def test_new_file_gets_the_default_mode(tmp_path):
    save_value(f"file://{tmp_path}/last.ckpt", 1.0)
    (tmp_path / "plain").touch()
    assert (tmp_path / "last.ckpt").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_write_follows_a_link_and_keeps_the_mode(tmp_path):
    target = tmp_path / "volume" / "target.ckpt"
    save_value(target, 1.0)
    target.chmod(0o640)
    link = tmp_path / "last.ckpt"
    link.symlink_to(target)
    save_value(link, 2.0)
    assert link.is_symlink()
    assert load_value(target) == [2]
    assert stat.S_IMODE(target.stat().st_mode) == 0o640


def test_file_is_synced_before_the_rename_and_directory_after_it(tmp_path):
    path = tmp_path / "last.ckpt"
    calls = []

    def record_sync(descriptor):
        calls.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), path.exists()))

    with mock.patch("os.fsync", record_sync):
        save_value(path, 1.0)
    assert calls == [(False, False), (True, True)]


@pytest.mark.parametrize("function_name", ["os.replace", "os.fsync"])
def test_io_error_raises_and_keeps_the_previous_file(tmp_path, function_name):
    save_value(tmp_path / "last.ckpt", 1.0)
    error = OSError(errno.EIO, "Input/output error")
    with mock.patch(function_name, side_effect=error), pytest.raises(OSError, match="Input/output"):
        save_value(tmp_path / "last.ckpt", 2.0)
    assert os.listdir(tmp_path) == ["last.ckpt"]
    assert load_value(tmp_path / "last.ckpt") == [1]


@pytest.fixture
def unsupported_rename():
    with mock.patch("os.replace", side_effect=OSError(errno.ENOSYS, "Function not implemented")):
        yield


def test_mount_without_rename_is_overwritten_with_a_warning(tmp_path, unsupported_rename):
    save_value(tmp_path / "last.ckpt", 1.0)
    with pytest.warns(UserWarning, match="overwritten in place"):
        save_value(tmp_path / "last.ckpt", 2.0)
    assert os.listdir(tmp_path) == ["last.ckpt"]
    assert load_value(tmp_path / "last.ckpt") == [2]


@pytest.mark.filterwarnings("ignore:.*overwritten in place")
def test_failed_overwrite_keeps_a_backup_until_the_next_save_succeeds(tmp_path, unsupported_rename):
    def truncate_and_fail(source, destination):
        Path(destination).write_bytes(b"")
        raise OSError(errno.ENOSPC, "No space left on device")

    with mock.patch("shutil.copyfile", truncate_and_fail), pytest.raises(OSError, match="No space"):
        save_value(tmp_path / "last.ckpt", 1.0)
    (backup,) = tmp_path.glob(".*.unfinished")
    assert _is_backup(str(backup))

    with mock.patch("os.fsync", side_effect=OSError(errno.EIO, "failed")), pytest.raises(OSError, match="failed"):
        save_value(tmp_path / "last.ckpt", 2.0)
    assert load_value(backup) == [1]

    save_value(tmp_path / "last.ckpt", 3.0)
    assert os.listdir(tmp_path) == ["last.ckpt"]


def test_read_only_directory_permits_only_its_writable_file(tmp_path):
    save_value(tmp_path / "first.ckpt", 1.0)  # imports what a save needs
    load_value(tmp_path / "first.ckpt")

    def job():
        if os.getuid() == 0:  # who may write anywhere
            os.setuid(65534)
        with tempfile.TemporaryDirectory() as directory:
            save_value(f"{directory}/last.ckpt", 1.0)
            os.chmod(directory, 0o500)
            with pytest.raises(PermissionError, match="new.ckpt"):
                save_value(f"{directory}/new.ckpt", 2.0)
            with pytest.warns(UserWarning, match="overwritten in place"):
                save_value(f"{directory}/last.ckpt", 2.0)
            assert load_value(f"{directory}/last.ckpt") == [2]

    assert get_forked_exit_code(job) == 0


def test_named_pipe_is_written_and_not_replaced(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    _write_atomically(pipe, lambda file: file.write(b"data"))
    assert os.read(reader, 10) == b"data"
    os.close(reader)


def test_longest_file_name_can_be_written(tmp_path):
    save_value(tmp_path / ("n" * 255), 1.0)
    assert os.listdir(tmp_path) == ["n" * 255]


def test_save_removes_leftovers_but_not_the_recent_file_of_another_writer(tmp_path):
    same_destination = Path(_create_temporary_path(str(tmp_path / "last.ckpt")))
    other_writer = Path(_create_temporary_path(str(tmp_path / "other.ckpt")))
    old_leftover = Path(_create_temporary_path(str(tmp_path / "other.ckpt")))
    earlier_release = tmp_path / f".{'0a' * 16}.unfinished"
    for path in (same_destination, other_writer, old_leftover, earlier_release):
        path.write_bytes(b"partial")
    yesterday = time.time() - 86400
    for path in (old_leftover, earlier_release):
        os.utime(path, (yesterday, yesterday))
    save_value(tmp_path / "last.ckpt", 1.0)
    assert set(tmp_path.iterdir()) == {other_writer, tmp_path / "last.ckpt"}


def test_two_writers_of_one_path_both_succeed(tmp_path):
    def save_during_first_sync(descriptor):
        with mock.patch("os.fsync"):
            if not (tmp_path / "last.ckpt").exists():
                save_value(tmp_path / "last.ckpt", 1.0)

    with mock.patch("os.fsync", save_during_first_sync):
        save_value(tmp_path / "last.ckpt", 2.0)
    assert load_value(tmp_path / "last.ckpt") == [2]


@pytest.mark.parametrize("error_type", [PermissionError, ConnectionError])
def test_failed_remote_write_raises_and_keeps_the_previous_file(tmp_path, error_type):
    filesystem_class = register_bucket(tmp_path)
    save_value("bucket://run/last.ckpt", 1.0)
    open_file = filesystem_class.open

    def open_and_fail(self, path, mode="rb", **options):
        with open_file(self, path, mode, **options) as file:
            file.write(b"partial")
        raise error_type("upload failed")

    with mock.patch.object(filesystem_class, "open", open_and_fail), pytest.raises(error_type, match="upload failed"):
        save_value("bucket://run/last.ckpt", 2.0)
    assert os.listdir(tmp_path / "run") == ["last.ckpt"]
    assert load_value(tmp_path / "run" / "last.ckpt") == [1]


def test_denied_write_to_an_object_store_raises(tmp_path):
    filesystem_class = register_bucket(tmp_path)
    with (
        mock.patch("lightning.fabric.utilities.cloud_io._is_object_storage", return_value=True),
        mock.patch.object(filesystem_class, "pipe", side_effect=PermissionError("expired token")),
        pytest.raises(PermissionError, match="expired token"),
    ):
        save_value("bucket://run/last.ckpt", 1.0)


def test_remote_name_is_not_expanded_as_a_pattern(tmp_path):
    register_bucket(tmp_path)
    save_value("bucket://run[1]/loss=[0.5].ckpt", 1.0)
    assert os.listdir(tmp_path / "run[1]") == ["loss=[0.5].ckpt"]
