"""How a head is computed for one kind of request, for `inspect --plan`. Nothing is compiled, and no row is read."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from cpu_tbe.backends.choose import open_store
from cpu_tbe.errors import printable
from cpu_tbe.graph.ir.foreign import Foreign
from cpu_tbe.graph.ir.printing import printed
from cpu_tbe.graph.ir.sizes import Scope
from cpu_tbe.graph.ir.values import in_order, is_fixed
from cpu_tbe.graph.ir.views import Reshape, View
from cpu_tbe.model.description import network_of
from cpu_tbe.model.files import load_contents
from cpu_tbe.model.requests import Requests
from cpu_tbe.snapshot.folder import map_file
from cpu_tbe.snapshot.manifest import read_complete_manifest

_HOW_OFTEN = {Scope.CONTEXT: "once for the request", Scope.ROW: "for each row"}


def print_plan(folder: Path, context: Sequence[str], outputs: Sequence[str]) -> None:
    tables, definition = load_contents(open_store(folder, read_complete_manifest(folder)), map_file)
    requests = Requests(definition, network_of(definition, {table.name: table.dim for table in tables}))
    kind = requests.kind(tuple(dict.fromkeys(outputs)) or requests.default_outputs, context)
    roots = requests.network.program(kind).values
    print(printable(f"{folder}: the plan for {', '.join(kind.outputs)}, with context {', '.join(context) or 'empty'}"))
    print(f"\n{printed(roots, views=False)}\n")
    computed = [x for x in in_order(roots, is_fixed) if x.args and not isinstance(x.op, View | Reshape)]
    for part, scope in {x.op.part: x.scope for x in computed if isinstance(x.op, Foreign)}.items():
        names = ", ".join(port.name for port in part.results)
        print(printable(f"onnxruntime computes {names} {_HOW_OFTEN[scope]}: {part.reason}"))
    counts = Counter(x.scope for x in computed if not isinstance(x.op, Foreign))
    print(f"kernels: {', '.join(f'{counts[scope]} {words}' for scope, words in _HOW_OFTEN.items())}")
