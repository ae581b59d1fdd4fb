"""Values as text, one line each."""

from collections.abc import Sequence

from cpu_tbe.graph.ir.sizes import Size, Symbol, substituted
from cpu_tbe.graph.ir.values import Value, in_order, is_fixed
from cpu_tbe.graph.ir.views import View, uniform


def printed(roots: Sequence[Value], weights: bool = False, views: bool = True) -> str:
    """With `weights`, also how the values that depend on weights alone are made.

    Without `views`, a view goes by the name of what it shows, unless it is one of the `roots`.
    """
    names, lines = dict[Value, str](), list[str]()
    for value in in_order(roots, (lambda _: False) if weights else is_fixed):
        if (known := uniform(value)) is not None:
            names[value] = f"{known:g}"
            continue
        if not views and isinstance(value.op, View) and value.args[0] in names and value not in roots:
            names[value] = names[value.args[0]]
            continue
        names[value] = f"%{len(lines)}"
        shown: dict[Symbol, Size] = {x: Symbol(names[x.source], "slot").size for x in value.symbols if x.source}
        loops, starts = ([substituted(size, shown) for size in each] for each in (value.loops, value.starts))
        rank, is_made = len(value.shape), weights or not is_fixed(value) or not value.args
        text = f"{value.op} {' '.join(names[arg] for arg in value.args)}".strip() if is_made else "folded"
        text += f" from {starts}" if is_made and any(starts) else ""
        text += f" along {loops[rank]}" if is_made and loops[rank:] else ""
        lines.append(f"{names[value]:>5} {value.scope.name.lower():<7} {value.dtype}{loops[:rank]} = {text}")
    return "\n".join(lines)
