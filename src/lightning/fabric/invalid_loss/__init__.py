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
"""Keeps training through batches that have no usable loss.

A *microbatch* is one batch on one rank, and an *accumulation window* is all microbatches of one optimizer step. Each
rank checks its own loss, the ranks all-reduce that status, and all of them then apply, rescale or skip the same step.

Three loops drive this package, each with one ``_InvalidLossGuard``:

- The ``Trainer``'s automatic optimization, from ``_TrainingGuard`` in ``lightning.pytorch.loops.invalid_loss.fit``.
  Start reading there.
- Its manual optimization, from ``lightning.pytorch.loops.invalid_loss.manual``.
- ``Fabric``, from ``fabric_guard`` and ``fabric_loop``.

In the last two, the user calls backward and the optimizer, so both use the package ``manual``.

A loss passes through these modules in order:

- ``status`` checks it, and holds the reasons, the all-reduce and the results.
- ``backward`` runs backward, while the strategy's gate from ``gates`` excludes an invalid gradient.
- ``guard`` hands the result to the features in ``hooks``, and stores the first error.
- ``optimizer_step`` rescales the gradients, checks their norm, and applies or skips the step.

"Strategy" alone means Lightning's, such as DDP, except where "a strategy is set": that is the user's choice of
``invalid_loss_strategy``, which the code calls ``strict``.

"""
