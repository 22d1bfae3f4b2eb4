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
import math

import torch

from lightning.pytorch.callbacks.invalid_batches.tracer import _NonFiniteTracer


def trace_origin(compute, batch):
    tracer = _NonFiniteTracer(torch.nn.Module(), torch.device("cpu"))
    with tracer.trace(batch):
        result = compute(batch["x"])
    return tracer.find_origin([result])


def test_names_the_operation_that_reached_the_result_and_not_an_earlier_mask():
    origin = trace_origin(
        lambda x: x.masked_fill(x > 1, -math.inf).softmax(0) + x.sqrt(), {"x": torch.tensor([2.0, -1.0])}
    )
    assert (origin.site.operation, origin.row_mask, origin.is_in_batch) == ("sqrt", [False, True], False)


def test_names_the_field_that_was_nonfinite_before_the_step():
    origin = trace_origin(lambda x: x.exp().sum(), {"x": torch.tensor([1.0, math.nan])})
    assert origin.is_in_batch
    assert "x" in origin.source_name


def test_finite_result_has_no_origin():
    assert trace_origin(lambda x: x.sqrt()[0], {"x": torch.tensor([1.0, -1.0])}) is None
