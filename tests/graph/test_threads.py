"""With enough rows, each thread takes chunks of its own."""

import numpy as np
import pytest

from tests.graph.sequence_graphs import ROWS, SequenceGraph


@pytest.mark.parametrize(("seed", "shared"), [(1, ()), (4, ("history", "user")), (3, ("user",))])
def test_many_rows_score_as_on_one_thread(seed, shared):
    g = SequenceGraph(seed)
    one, two = g.model(threads=1), g.model(threads=2)
    samples = [g.sample(row % 4) for row in range(700)]
    context = {name: samples[3][name] for name in shared}
    columns = {name: [x[name].tolist() for x in samples] for name in samples[0] if name not in shared}
    expected = one.predict(columns, context)
    np.testing.assert_array_equal(two.predict(columns, context), expected)

    batch = two.encode(columns, context, ["score"])
    item = list(two.definition.inputs.features).index("item")
    batch.ids[batch.offsets_of(item)[[5, 650]]] = ROWS
    result = two.run(batch, ["score"], keep_faults=True)
    assert [fault.row for fault in result.faults] == [5, 650]
    np.testing.assert_array_equal(*(np.delete(x, [5, 650], 0) for x in (result.outputs["score"], expected)))
