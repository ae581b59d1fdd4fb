"""Filters against a plain reading of MongoDB's rules."""

import datetime
import operator

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cpu_tbe import InvalidInput
from cpu_tbe.catalogue import filters
from cpu_tbe.catalogue.changes import ItemChange
from cpu_tbe.catalogue.kernels import rows_of
from cpu_tbe.catalogue.types import TYPES
from cpu_tbe.recommender.staging import new_catalogue
from cpu_tbe.system.memory import allocate_zeros

_DAY = datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC)
VALUES = {
    "boolean": [True, False],
    "int32": [-(2**31) + 1, -3, 0, 1, 2, 3, 7, 900, 2**31 - 1],
    "int64": [-(2**63) + 1, -1, 0, 1, 2, 5, 2**53, 2**53 + 1, 2**63 - 1],
    "float32": [-2.5, -0.0, 0.0, 0.25, 1.0, 3.0, 2.0**100],
    "float64": [-1e300, -0.0, 0.1, 1.0, 2.0, 19.99, 5e-324],
    "text": ["", " ", "a", "A", "ab", "b", "é", "日本", "x" * 2000],
    "time": [_DAY + datetime.timedelta(microseconds=n) for n in (-(10**15), -1, 0, 1, 10**9)],
}
BETWEEN = {"int32": [0.5, 2.0, -1e30, 2**31, 2**70], "int64": [1.5, 1e19, -(2**63), float("inf")], "float64": [1, 2]}
_rng = np.random.default_rng(0)


def _one(kind):
    return None if _rng.random() < 0.15 else VALUES[kind][_rng.integers(len(VALUES[kind]))]


COLUMNS = {kind: [_one(kind) for _ in range(333)] for kind in VALUES}
for _kind in VALUES:
    COLUMNS[f"list of {_kind}"] = [
        None if n == 4 else [_one(_kind) for _ in range(n)] for n in _rng.integers(5, size=333)
    ]
ITEMS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
_ORDER = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


@pytest.fixture(scope="module")
def catalogue():
    columns = {name: pa.array(values, TYPES[name]) for name, values in COLUMNS.items()}
    return new_catalogue("id", ItemChange.of("id", columns | {"id": range(333)}), allocate_zeros)


def meets(value, name, operand):
    values = value if isinstance(value, list) else [value]
    if name == "$not":
        return not all(meets(value, *pair) for pair in operand.items())
    if name in _ORDER:
        return any(each is not None and _ORDER[name](each, operand) for each in values)
    wanted = operand if name in ("$in", "$nin") else [operand]
    return any(each in wanted for each in values) == (name in ("$eq", "$in"))


def passes(item, written):
    def holds(name, given):
        if name in ("$and", "$or"):
            return (all if name == "$and" else any)(passes(item, each) for each in given)
        if name == "$not":
            return not passes(item, given)
        return all(meets(item[name], *pair) for pair in (given if isinstance(given, dict) else {"$eq": given}).items())

    return all(holds(*pair) for pair in written.items())


@st.composite
def _on(draw, name):
    kind = name.removeprefix("list of ")
    value = st.sampled_from(VALUES[kind] + BETWEEN.get(kind, []))
    nullable = value | st.none()
    operators = dict.fromkeys(_ORDER, value) | dict.fromkeys(["$eq", "$ne"], nullable)
    operators |= dict.fromkeys(["$in", "$nin"], st.lists(nullable, max_size=7))
    one = st.one_of(st.tuples(st.just(key), operand) for key, operand in operators.items())
    some = st.lists(one, min_size=1, max_size=2).map(dict)
    return name, draw(nullable | some | some.map(lambda inner: {"$not": inner}))


def _joined(inner):
    lists = st.lists(inner, min_size=1, max_size=3)
    return st.one_of(st.fixed_dictionaries({name: x}) for name, x in (("$and", lists), ("$or", lists), ("$not", inner)))


FILTERS = st.recursive(st.lists(st.one_of(map(_on, COLUMNS)), min_size=1, max_size=2).map(dict), _joined, max_leaves=3)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(FILTERS)
def test_a_filter_passes_just_the_items_that_it_describes(catalogue, written):
    keep, bits = filters.compile_filter(written, catalogue), catalogue.held[: catalogue.words].copy()
    keep(bits, None)
    expected = [row for row, item in enumerate(ITEMS) if passes(item, written)]
    assert rows_of(bits).tolist() == expected
    some = np.arange(330, 0, -3)
    assert filters.passing(keep, some).tolist() == [row for row in some if row in expected]


def test_every_type_comes_back_as_it_went_in(catalogue):
    assert {name: values.to_pylist() for name, values in catalogue.take(np.arange(333), COLUMNS).items()} == COLUMNS


def test_operands_are_read_as_their_column_was():
    columns = {"id": [1, 2], "price": np.float32([19.99, 20]), "at": [_DAY, _DAY + datetime.timedelta(hours=2)]}
    small = new_catalogue("id", ItemChange.of("id", columns), allocate_zeros)
    for written in (
        {"price": 19.99},
        {"at": "2026-01-01"},
        {"at": {"$lt": "2026-01-01T03:00+02:00"}},
        {"at": _DAY.date()},
    ):
        assert filters.passing(filters.compile_filter(written, small), np.arange(2)).tolist() == [0]


def _nested(depth):
    return {"$not": _nested(depth - 1)} if depth else {"boolean": True}


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ({"txt": "a"}, "unknown column 'txt'; did you mean 'text'"),
        ({"text": {"$like": "a"}}, r"unknown operator '\$like'"),
        ({"$nor": []}, r"unknown operator '\$nor'"),
        ({"text": 1}, "column 'text', which holds text, cannot take 1"),
        ({"int32": "1"}, "cannot take '1'"),
        ({"int32": True}, "cannot take True"),
        ({"boolean": 1}, "cannot take 1"),
        ({"time": 5}, "cannot take 5"),
        ({"time": {"$gt": "soon"}}, "column 'time'.*soon"),
        ({"float64": {"$lt": None}}, "cannot take None"),
        ({"float64": float("nan")}, "NaN"),
        ({"list of text": ["a"]}, r"\$in takes a list"),
        ({"text": {"$in": "abc"}}, "takes a list"),
        ({"text": "\ud800"}, "column 'text'"),
        ({"text": {}}, "no operator"),
        ({"$or": []}, "one or more"),
        ([], "must be an object"),
        (_nested(16), "more than 16 deep"),
        ({"$or": [{"int32": 1}] * 300}, "more than 256"),
        ({"int32": {"$in": range(1_000_001)}}, "more than 1,000,000 values"),
    ],
)
def test_a_bad_filter_is_refused_by_name(catalogue, written, message):
    with pytest.raises(InvalidInput, match=message):
        filters.compile_filter(written, catalogue)
