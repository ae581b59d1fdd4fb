"""A part of the graph that onnxruntime runs."""

import msgspec
import numpy as np

from cpu_tbe.graph.definition import FOREIGN, OnnxPart
from cpu_tbe.graph.ir import views
from cpu_tbe.graph.ir.foreign import Foreign
from cpu_tbe.graph.ir.values import make
from cpu_tbe.graph.tracing.operations.base import Call, operation
from cpu_tbe.graph.tracing.tensor import Tensor, group_of, own_sizes
from cpu_tbe.graph.tracing.tracer import Tracer


@operation(FOREIGN)
def foreign(t: Tracer, call: Call, *inputs: Tensor) -> tuple[Tensor, ...]:
    part, args, results = msgspec.convert(call.node.attributes, OnnxPart), [], []
    for x, feed in zip(inputs, part.feeds, strict=True):
        x = x if feed.batch_axis is None else t.of_one_row(x, feed.batch_axis, call.rows, call.batch)
        for axis in range(x.ndim):
            x = x.flat(axis)
        args.append(views.view(x.value, x.shape, [axis for axis, group in enumerate(x.groups) if group]))
    for number, result in enumerate(part.results):
        groups = tuple(group_of(t.lengths[size] if isinstance(size, str) else size) for size in result.shape)
        x = Tensor(make(Foreign(part, number), args, own_sizes(groups), np.dtype(result.dtype)), groups)
        if (at := result.batch_axis) is not None and call.rows:
            x = Tensor(x.value, views.replaced(groups, at, (call.rows, *groups[at])))
        elif at is not None:
            spread = t.expanded(x.unsqueezed(at), (*x.shape[:at], call.batch, *x.shape[at:]))
            x = spread.reshaped(views.replaced(x.shape, at, call.batch * x.shape[at]))
        results.append(x)
    return tuple(results)
