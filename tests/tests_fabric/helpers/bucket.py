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
"""A fake remote store that several processes can share."""

import fsspec
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem


def register_bucket(root_directory, has_rename=True):
    """Maps `bucket://` to `root_directory`, and returns the file system's class.

    As on S3, listings have no protocol. Unlike on S3, a partial upload is visible. Without `has_rename`, `mv` is
    fsspec's default: a copy and a removal.

    """

    class BucketFileSystem(DirFileSystem):
        protocol = "bucket"
        cachable = False

        def __init__(self, **options):
            super().__init__(str(root_directory), LocalFileSystem(auto_mkdir=True))

        def mv(self, source, destination, **options):
            if has_rename:
                super().mv(source, destination, **options)
                return
            self.pipe_file(destination, self.cat_file(source))
            self.rm_file(source)

    fsspec.register_implementation("bucket", BucketFileSystem, clobber=True)
    return BucketFileSystem
