"""The readers' options, the columns asked of them, and the rows that they return."""

import abc
import codecs
import contextlib
import difflib
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyarrow as pa

from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.inputs.batch import Fault
from cpu_tbe.snapshot.config import InputConfig
from cpu_tbe.system.arrays import Array

_NUMERIC_IDS = ("row", "int", "bucket", "integer", "number", "double")
_NULL_MARKER = re.compile(r"('(na|n/a|#n/a|nan|null|none|\\\\n|\?|-)'|nan) is n", re.IGNORECASE)
_COMMA_NUMBER = re.compile(r"'[-+\d.]*\d,[\d,.]+' is not")


class BadFile(InvalidInput):
    """A file that cannot be read, or whose layout is ambiguous or does not fit the model."""

    code = "bad_file"


class BadRow(InvalidInput):
    """A row that cannot be scored."""

    code = "bad_row"


@dataclass(frozen=True)
class ReadOptions:
    """What settles an ambiguous text file. Each is the flag of `cpu-tbe score` with the same name."""

    separator: str | None = None
    columns: tuple[str, ...] | None = None
    skip_lines: int = 0
    encoding: str | None = None
    decimal: str | None = None
    missing: tuple[str, ...] = ()
    quoting: bool | None = None
    backslash_escapes: bool | None = None
    empty_rows: str | None = None  # "skip" or "score"
    verbatim: tuple[str, ...] = ()
    parse: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        mark = self.separator
        if mark is not None and not re.fullmatch(r'[^"\r\n\ud800-\udfff]+', mark):
            raise InvalidInput(f"--separator must be text with no quote or line break, or tab, not {shown(mark)}")
        if self.decimal not in (None, ".", ","):
            raise InvalidInput(f"--decimal must be . or , and not {shown(self.decimal)}")
        try:
            codecs.decode(b"", self.encoding or "utf-8")
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise InvalidInput(f"--encoding {shown(self.encoding)} is not a text encoding, such as cp1252") from None

    @property
    def missing_numbers(self) -> list[float]:
        """The markers for no value, such as NaN or -999, that Parquet and JSON would hold as numbers."""
        numbers = []
        for marker in self.missing:
            with contextlib.suppress(ValueError):
                numbers.append(int(marker) if marker.lstrip("+-").isdigit() else float(marker))
        return numbers


def normalized(name: str) -> str:
    """A column name without what people vary freely: case, width, and spaces, hyphens or underscores."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")


@dataclass(frozen=True)
class WantedColumns:
    """The columns to read: a model's, and others that pass through untouched."""

    config: InputConfig
    extra: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()  # extra ones that a file need not have
    rows_per_chunk: int = 8192
    partition: Mapping[str, str | None] = field(default_factory=dict)  # from one file's folders, if it lacks them

    @cached_property
    def inputs(self) -> list[str]:
        return self.config.used_columns()

    @cached_property
    def required(self) -> list[str]:
        config = self.config
        dense = config.dense_columns if config.dense and not config.dense.optional else []
        sparse = [c for name, f in config.features.items() if not f.optional for c in config.columns_of(name)]
        return [name for name in dict.fromkeys([*dense, *sparse]) if name not in self.partition]

    @cached_property
    def numeric(self) -> dict[str, str | None]:
        """The columns that the model reads only as numbers, each with the separator between its values."""
        uses: dict[str, set[tuple[bool, str | None]]] = {name: {(True, None)} for name in self.config.dense_columns}
        for name, feature in self.config.features.items():
            uses.setdefault(feature.column or name, set()).add((feature.ids in _NUMERIC_IDS, feature.separator))
            if feature.weights:
                uses.setdefault(feature.weights, set()).add((True, feature.separator))
        single = {name: ways.pop() for name, ways in uses.items() if len(ways) == 1}
        return {name: separator for name, (is_number, separator) in single.items() if is_number}

    @cached_property
    def textual(self) -> set[str]:
        """The columns whose text may be an id, whatever it spells."""
        return {f.column or name for name, f in self.config.features.items() if f.ids in ("hash", "vocab")}

    def may_all_be_missing(self, columns: Collection[str]) -> bool:
        dense = self.config.dense
        features = [feature for name, feature in self.config.features.items() if (feature.column or name) in columns]
        return (not dense or dense.missing is not None) and all(f.missing is not None or f.separator for f in features)

    @cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.inputs, *self.extra, *self.optional]))

    @cached_property
    def known(self) -> list[str]:
        """With the columns that the config lists but does not read."""
        return list(dict.fromkeys([*self.names, *(self.config.columns or ())]))

    def split(self, named: Mapping[str, pa.Array]) -> tuple[dict[str, pa.Array], dict[str, pa.Array]]:
        """The model's inputs among these columns, and the extra ones."""
        inputs = {name: named[name] for name in self.inputs if name in named}
        return inputs, {name: named[name] for name in (*self.extra, *self.optional) if name in named}

    def locate(self, present: Sequence[str], file: str, advice: str = "") -> dict[str, int]:
        """Each wanted column's position among a file's. An exact name beats one that only looks alike."""
        exact: dict[str, list[int]] = {}
        alike: dict[str, list[int]] = {}
        for position, name in enumerate(present):
            exact.setdefault(name.strip(), []).append(position)
            if name.strip() not in self.inputs:
                alike.setdefault(normalized(name), []).append(position)
        anything = {normalized(name): [position] for position, name in enumerate(present)}
        found = {}
        for name in self.names:
            places = exact.get(name.strip()) or alike.get(normalized(name))
            places = places or (None if name in self.inputs else anything.get(normalized(name)))
            if places and len(places) > 1 and (name in self.inputs or name in self.extra):
                raise BadFile(f"{file}: columns {places[0] + 1} and {places[1] + 1} are both named {shown(name)}")
            if places and len(places) == 1:
                found[name] = places[0]
        # Even if each is optional, a file with none of the model's columns is the wrong file.
        available = found.keys() | self.partition.keys()
        needed = self.required if available & set(self.inputs) else self.required or self.inputs
        if absent := [name for name in dict.fromkeys([*needed, *self.extra]) if name not in available]:
            spare = [name[:200] for position, name in enumerate(present) if position not in found.values()]
            close = difflib.get_close_matches(absent[0], spare[:1000], n=1)
            others = f" (and {len(absent) - 1} more)" if len(absent) > 1 else ""
            has = f"is {shown(close[0])} meant?" if close else f"it has {shown(list(present), 200)}."
            raise BadFile(f"{file} lacks column {shown(absent[0])}{others}; {has} {advice}".rstrip())
        return found


@dataclass(frozen=True)
class Reject:
    """A row that gets no score, and why."""

    file: str
    unit: str  # "line", or "row" where a file has no lines
    line: int
    column: str | None
    problem: str
    text: str  # the row as it came

    def error(self) -> BadRow:
        column = f", column {self.column!r}" if self.column else ""
        return BadRow(f"{self.file}, {self.unit} {self.line}{column}: {self.problem}")


@dataclass
class Rows:
    """Consecutive rows of one file."""

    file: str
    unit: str
    lines: Array  # where each row starts, from 1
    columns: dict[str, Any]  # the model's inputs, as it names them: Arrow arrays or lists
    extra: dict[str, pa.Array]
    text_of: Callable[[int], str]  # a row as it came
    rejects: list[Reject] = field(default_factory=list)  # malformed rows, which are not among these
    skipped: int = 0  # lines that hold no data: titles, blank rows, repeated headers

    @property
    def size(self) -> int:
        return len(self.lines)

    def reject(self, row: int, column: str | None, problem: str) -> Reject:
        if _NULL_MARKER.match(problem):
            problem += "; if it stands for no value, name it with --missing"
        elif _COMMA_NUMBER.match(problem) and self.unit == "line":
            problem += "; say which mark is the decimal one with --decimal , or --decimal ."
        return Reject(self.file, self.unit, int(self.lines[row]), column, problem, self.text_of(row))

    def raise_first(self, faults: Iterable[Fault]) -> None:
        for fault in faults:
            raise self.reject(fault.row, fault.column, fault.problem).error()


@dataclass(frozen=True)
class Chunk(abc.ABC):
    """A part of a file that any thread or process can parse by itself."""

    file: str
    wanted: WantedColumns
    options: ReadOptions
    fraction_read: float  # how much of its file lies before its end, from 0 to 1

    @abc.abstractmethod
    def parse(self) -> Rows: ...


Chunks = Iterator[Chunk]
Faults = dict[int, tuple[str | None, str]]  # a bad row -> the column at fault, and the problem
