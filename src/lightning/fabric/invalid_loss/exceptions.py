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
class InvalidLossError(RuntimeError):
    """Raised on every rank when training cannot continue after an invalid loss.

    The usual causes are the strategy ``"raise"``, an exceeded limit of the policy, and weights that are no longer
    finite. The message names the cause and the remedy.

    """
