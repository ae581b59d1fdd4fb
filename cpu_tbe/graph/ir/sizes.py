"""Sizes that are known only at run time: polynomials in symbols, and their minima, maxima and quotients."""

import enum
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, Union

Size: TypeAlias = Union[int, "Formula"]
_Term: TypeAlias = tuple["Atom", ...]
UNBOUNDED = 1 << 62
_serials = itertools.count()


class Scope(enum.IntEnum):
    """How often a value is computed."""

    WEIGHTS = 0  # once for each revision of the head
    CONTEXT = 1  # once for each request
    ROW = 2


class Atom:
    def __init__(self, symbols: Iterable["Symbol"]) -> None:
        self.serial, self.symbols = next(_serials), frozenset(symbols)

    @property
    def size(self) -> "Formula":
        return Formula({(self,): 1})


class Symbol(Atom):
    """A whole number from `low` to `high`. By its `kind` it is:

    - "length": of an input;
    - "measured": what the scalar `source` holds, such as the first position that is not padding;
    - "step": the counter of a loop;
    - "batch": the number of rows, or a row's own number. No value that is served may depend on one;
    - "slot": a number that the runtime supplies, such as an address.
    """

    def __init__(
        self, name: str, kind: str, low: Size = 0, high: Size = UNBOUNDED, scope: Scope = Scope.ROW, source: Any = None
    ) -> None:
        super().__init__(())
        self.name, self.kind, self.low, self.high, self.scope, self.source = name, kind, low, high, scope, source

    def __repr__(self) -> str:
        return self.name


class Call(Atom):
    def __init__(self, name: str, left: Size, right: Size) -> None:
        super().__init__(symbols_of(left) | symbols_of(right))
        self.name, self.left, self.right = name, left, right

    def __repr__(self) -> str:
        return f"{self.name}({self.left}, {self.right})"


class Formula:
    """Never a constant, which is a plain int. Equal formulas are equal for all values, but not the other way round."""

    __slots__ = ("_hash", "symbols", "terms")

    def __init__(self, terms: dict[_Term, int]) -> None:
        self.terms, self._hash = terms, hash(frozenset(terms.items()))
        self.symbols: frozenset[Symbol] = frozenset().union(
            *([atom] if isinstance(atom, Symbol) else atom.symbols for term in terms for atom in term)
        )

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self.terms == other.terms

    def __add__(self, other: Size) -> Size:
        return _added(self, other, 1) if other else self

    def __mul__(self, other: Size) -> Size:
        return self if other == 1 else _multiplied(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return _added(self, other, -1) if other else self

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        rest = self.terms.get((), 0) % other if isinstance(other, int) and other > 0 else 0
        exact = divided(self - rest, other)
        return _call("div", self, other) if exact is None else exact

    def __rfloordiv__(self, other: Size) -> Size:
        return other and _call("div", other, self)

    def __repr__(self) -> str:
        parts = ["*".join(map(str, [n] * (n != 1 or not term) + [*term])) for term, n in self.terms.items()]
        return " + ".join(parts).replace("+ -1*", "- ").replace("+ -", "- ")


def terms_of(size: Size) -> Mapping[_Term, int]:
    return size.terms if isinstance(size, Formula) else {(): int(size)} if size else {}


def symbols_of(size: Size) -> frozenset[Symbol]:
    return size.symbols if isinstance(size, Formula) else frozenset()


def _sum(terms: Iterable[tuple[_Term, int]]) -> Size:
    total: dict[_Term, int] = {}
    for term, factor in terms:
        total[term] = total.get(term, 0) + factor
    total = {term: factor for term, factor in total.items() if factor}
    return Formula(total) if any(total) else total.get((), 0)


@functools.lru_cache(4096)
def _added(left: Formula, right: Size, sign: int) -> Size:
    return _sum([*left.terms.items(), *((term, sign * factor) for term, factor in terms_of(right).items())])


@functools.lru_cache(4096)
def _multiplied(left: Formula, right: Size) -> Size:
    pairs = itertools.product(left.terms.items(), terms_of(right).items())
    return _sum((tuple(sorted(a + b, key=lambda atom: atom.serial)), m * n) for (a, m), (b, n) in pairs)


_calls: weakref.WeakValueDictionary[tuple[str, Size, Size], Call] = weakref.WeakValueDictionary()


def _call(name: str, left: Size, right: Size) -> Formula:
    swapped = name != "div" and _calls.get((name, right, left))
    return (swapped or _calls.setdefault((name, left, right), Call(name, left, right))).size


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def divided(size: Size, by: Size) -> Size | None:
    """The quotient, if it is whole for all values and plain to see."""
    if isinstance(size, int) and isinstance(by, int):
        return size // by if by and not size % by else None
    left, quotient = size, []
    if not (divisor := terms_of(by)):
        return None

    def leading(terms: Mapping[_Term, int]) -> _Term:
        return max(terms, key=lambda term: (len(term), [atom.serial for atom in term]))

    first = leading(divisor)
    while terms := terms_of(left):
        rest = list(term := leading(terms))
        if terms[term] % divisor[first] or any(term.count(atom) < first.count(atom) for atom in first):
            return None
        for atom in first:
            rest.remove(atom)
        quotient.append((tuple(rest), terms[term] // divisor[first]))
        left = left - _sum(quotient[-1:]) * by
    return _sum(quotient)


def at_most(left: Size, right: Size) -> bool:
    """Whether that is certain."""
    return left <= right if isinstance(left, int) and isinstance(right, int) else _is_natural(right - left, 12)


@functools.lru_cache(4096)
def _is_natural(size: Size, depth: int) -> bool:
    """Puts bounds in place of the newest atom, whose own bounds can mention only older ones."""
    if not isinstance(size, Formula):
        return size >= 0
    atom = max((atom for term in size.terms for atom in term), key=lambda atom: atom.serial)
    if not depth:
        return False
    if any(atom in term and len(term) > 1 for term in size.terms):
        factors = {other for term in size.terms for other in term}
        return all(_is_natural(other.size, depth - 1) for other in factors) and largest(-size) <= 0
    factor = size.terms[atom,]
    rest = size - atom.size * factor
    if isinstance(atom, Symbol):
        return _is_natural(rest + (atom.low if factor > 0 else atom.high) * factor, depth - 1)
    assert isinstance(atom, Call)
    if atom.name == "div":
        if not isinstance(atom.right, int) or atom.right < 1:
            return False
        slack = atom.right - 1  # a whole number that is above -1 is natural
        return _is_natural(rest * atom.right + (atom.left - slack * (factor > 0)) * factor + slack, depth - 1)
    needed = all if (atom.name == "min") == (factor > 0) else any
    return needed(_is_natural(rest + side * factor, depth - 1) for side in (atom.left, atom.right))


def least(left: Size, right: Size) -> Size:
    return left if at_most(left, right) else right if at_most(right, left) else _call("min", left, right)


def most(left: Size, right: Size) -> Size:
    return right if at_most(left, right) else left if at_most(right, left) else _call("max", left, right)


def clamped(size: Size, low: Size, high: Size) -> Size:
    return least(most(size, low), high)


def ceiling(size: Size, by: Size) -> Size:
    """The quotient, rounded up."""
    exact = divided(size, by)
    return (size + by - 1) // by if exact is None else exact


_CALLED: dict[str, Callable[[Size, Size], Size]] = {"min": least, "max": most, "div": lambda x, y: x // y if y else 0}


def substituted(size: Size, values: Mapping[Symbol, Size]) -> Size:
    if not isinstance(size, Formula) or size.symbols.isdisjoint(values):
        return size

    def of(atom: Atom) -> Size:
        if isinstance(atom, Call):
            left, right = substituted(atom.left, values), substituted(atom.right, values)
            # Other names for its symbols decide nothing new.
            is_renamed = all(isinstance(values.get(symbol, symbol.size), Formula) for symbol in atom.symbols)
            return _call(atom.name, left, right) if is_renamed else _CALLED[atom.name](left, right)
        assert isinstance(atom, Symbol)
        return values.get(atom, atom.size)

    return sum(product(map(of, term)) * factor for term, factor in size.terms.items())


def _is_length(symbol: Symbol) -> bool:
    return symbol.kind == "length"


def _nothing(_: Symbol) -> bool:
    return False


@functools.lru_cache(4096)
def bound(size: Size, upper: bool = True, kept: Callable[[Symbol], bool] = _is_length) -> Size:
    """A limit that mentions only the symbols that are `kept`. Memory is laid out by such limits."""
    if not isinstance(size, Formula) or all(map(kept, size.symbols)):
        return size

    def of(atom: Atom, upper: bool) -> Size:
        if isinstance(atom, Call):
            right = bound(atom.right, upper != (atom.name == "div"), kept)
            return _CALLED[atom.name](bound(atom.left, upper, kept), right)
        assert isinstance(atom, Symbol)
        return atom.size if kept(atom) else bound(atom.high if upper else atom.low, upper, kept)

    return sum(product(of(atom, upper == (n > 0)) for atom in term) * n for term, n in size.terms.items())


def largest(size: Size) -> int:
    found = size if isinstance(size, int) else bound(size, kept=_nothing)
    assert isinstance(found, int)
    return found


def typical(sizes: Iterable[Size]) -> int:
    """A shape's elements if each length were of a usual size, for choices that affect only speed."""
    size = bound(product(map(bound, sizes)))
    return largest(substituted(size, {symbol: least(symbol.high, 200) for symbol in symbols_of(size)}))


def count(sizes: Iterable[Size]) -> int:
    """The most elements that a shape can have."""
    return math.prod(map(largest, sizes))
