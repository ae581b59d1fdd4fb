"""Items from any file that `score` reads. Text that declares no types gets those that its values show."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from cpu_tbe.catalogue.changes import ItemChange
from cpu_tbe.catalogue.types import (
    CAST_ERRORS,
    TEXT,
    TIME,
    fitted,
    from_python,
    is_list,
    is_number,
    times_from,
    type_named,
    with_elements,
)
from cpu_tbe.datafiles import spelling
from cpu_tbe.datafiles.delimited import DelimitedChunk
from cpu_tbe.datafiles.folders import find_sources
from cpu_tbe.datafiles.json_lines import JsonChunk
from cpu_tbe.datafiles.reading import chunks_of, data_files, rows_of
from cpu_tbe.datafiles.rows import BadFile, ReadOptions, WantedColumns, normalized
from cpu_tbe.datafiles.sources import Source, opened
from cpu_tbe.datafiles.typed_values import spelled_value
from cpu_tbe.errors import shown
from cpu_tbe.snapshot.config import FeatureConfig, InputConfig

_NULL = r"NA|N/A|n/a|#N/A|NaN|nan|NULL|null|None|<NA>|NaT|\\N"
_INTEGER, _WHOLE = r"0|-?[1-9]\d{0,18}", r"-?(0|[1-9]\d{0,14})\.0+"
_NUMBER = r"[-+]?((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)([eE][-+]?\d+)?"
_LIKE_A_NUMBER = "[-+\u2212]?[\\d.,'\u2019 \u00a0\u202f\u2009]*\\d\\.?([eE][-+]?\\d+)?"
_TIME = r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d(:?\d\d)?)?)?"
_OTHER_TIME = (
    r"(\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d{4}[/.]\d\d?[/.]\d\d?"
    r"|\d\d?[- ][A-Z][a-z]{2,8}[- ]\d{4}|[A-Z][a-z]{2,8} \d\d?, \d{4})(,? \d\d?:\d\d.*)?"
)


class Hints(msgspec.Struct, frozen=True):
    """What a recommender knows of its columns, by which text is read as its models would read it."""

    types: dict[str, str] = {}
    ids: dict[str, str] = {}  # of the columns that a model reads: "number", "integer", "text" or "hex"
    separators: dict[str, str] = {}
    flags: dict[str, Any] = {}  # [catalogue.reading]

    def options(self, given: ReadOptions, is_own_file: bool) -> ReadOptions:
        """The flags fill in what `given` leaves unsaid. Only `missing` holds for a file of another layout too."""
        flags: dict[str, Any] = {name: tuple(x) if isinstance(x, list) else x for name, x in self.flags.items()}
        unsaid = (name for name in flags if getattr(given, name) == getattr(ReadOptions, name))
        return replace(given, **{name: flags[name] for name in unsaid if is_own_file or name == "missing"})


@dataclass(frozen=True)
class _AnyColumns(WantedColumns):
    """Notes which columns a file has."""

    seen: list[str] = field(default_factory=list)

    def locate(self, present: Sequence[str], file: str, advice: str = "") -> dict[str, int]:
        self.seen[:] = present
        return super().locate(present, file, advice)


def name_of(location: str) -> str:
    """Without the rest of a URL, which may hold a password."""
    return os.path.basename(location.partition("?")[0].rstrip("/"))


def digest_of(sources: Sequence[Source]) -> str:
    digest = xxhash.xxh3_128()
    for source in sources:
        if source.size is None:
            return ""
        with source.open() as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def read_items(location: str, key: str, hints: Hints, options: ReadOptions, ignore_log: bool = False) -> ItemChange:
    """An object of JSON Lines has only the columns that it names, and any other row has all of its file's."""
    known = [key, *(name for name in (*hints.types, *hints.ids) if name != key)]
    wanted = _AnyColumns(InputConfig(features={key: FeatureConfig(ids="hash")}), optional=tuple(known[1:]))
    options, sources = replace(options, verbatim=(key,)), find_sources(location, ignore_log)
    if sources[0].size is None:
        raise BadFile(f"{sources[0].name} can be read only once; save the items as a file")
    tables, records, separators = list[pa.Table](), list[dict[str, Any]](), set[int | None]()
    for source in data_files(sources, wanted, options):
        if next(chunks_of(source, wanted, options), None) is None:
            continue
        with opened(source) as file:
            names = _names([*wanted.seen, *(name for name in file.partition if name not in wanted.seen)], known)
            partition = file.partition
        for chunk in chunks_of(source, WantedColumns(wanted.config, tuple(names.values())), options):
            rows = rows_of(chunk, {})
            if rows.rejects:
                raise min(rows.rejects, key=lambda reject: reject.line).error()
            if isinstance(chunk, JsonChunk):
                records += ({names.get(n, n): x for n, x in (partition | item).items()} for item in chunk.objects()[2])
            else:
                tables.append(pa.table({name: _plain(values, options) for name, values in rows.extra.items()}))
                separators.add(chunk.layout.dialect.separator if isinstance(chunk, DelimitedChunk) else None)
        if source.has_changed():
            raise BadFile(f"{source.name} changed while it was being read")
    if not (tables or records):
        raise BadFile(f"{sources[0].name} has no header and no rows")
    if (records and tables) or (None in separators and len(separators) > 1):
        raise BadFile(f"{sources[0].name} and the files beside it are not all of one kind")
    if len({frozenset(table.column_names) for table in tables}) > 1:
        raise BadFile(f"{sources[0].name} and the files beside it do not all have the same columns")
    if records:
        change = ItemChange.of(key, records)
        columns = {name: _plain(values, options) for name, values in change.columns.items()}
        columns |= {name: _times(name, x) for name, x in columns.items() if name not in (*hints.ids, *hints.types)}
    else:
        try:
            whole = pa.concat_tables(tables, promote_options="permissive")
        except CAST_ERRORS as error:
            raise BadFile(f"{sources[0].name} and the files beside it differ in their types: {error}") from None
        columns = {name: fitted(name, whole[name]) if name != key else whole[name] for name in whole.column_names}
        if None not in separators:
            columns = _from_text(columns, key, hints, options, separators == {ord(",")})
        change = ItemChange.of(key, columns)
        columns = dict(change.columns)
    columns |= {name: _declared(name, columns[name], hints) for name in columns.keys() & hints.types}
    key_type = hints.types.get(key, change.keys.type)
    if key_type not in ("int64", "text"):
        raise BadFile(f'column {key!r} is the key, so its type is "int64" or "text", and not {shown(key_type)}')
    keys = change.keys.as_type("text" if key_type == "text" else "int64", f"column {key!r}")
    return replace(change, keys=keys, columns=columns, file=digest_of(sources))


def _names(present: Sequence[str], known: Sequence[str]) -> dict[str, str]:
    """A known column keeps its name, however the file spells it. A frame's unnamed index is left out."""
    alike = {normalized(name): name for name in known if name not in present}
    named = (name for name in present if name.strip() and not re.fullmatch(r"__index_level_\d+__|Unnamed: 0", name))
    return {name: alike.get(normalized(name), name.strip()) for name in named}


def _plain(values: pa.Array, options: ReadOptions) -> pa.Array:
    is_text = values.type in (pa.string(), TEXT)
    values = spelling.without_markers(values.cast(TEXT), options.missing) if is_text else values
    if options.missing_numbers and is_number(values.type):
        is_marker = pc.is_in(values.cast(pa.float64(), safe=False), pa.array(options.missing_numbers, pa.float64()))
        return pc.if_else(is_marker, None, values)
    return values


def _matches(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(texts, f"^(?:{pattern})$")


def _all_match(texts: pa.Array, pattern: str) -> bool:
    return all(pc.all(_matches(part, pattern), min_count=0).as_py() for part in (texts[:64], texts))


def _times(name: str, values: pa.Array) -> pa.Array:
    if values.type == TEXT and values.null_count < len(values) and _all_match(values, _OTHER_TIME):
        raise BadFile(  # as text, a filter would order them by their letters
            f"column {name!r} has dates such as {shown(values.drop_null()[0].as_py())}; write them as in 2026-01-31, "
            'or give the column the type "text" in [catalogue.types]'
        )
    try:
        return times_from(values) if values.type == TEXT and _all_match(values, _TIME) else values
    except CAST_ERRORS:  # such as 0000-00-00
        return values


def _from_text(
    columns: dict[str, pa.Array], key: str, hints: Hints, options: ReadOptions, by_commas: bool
) -> dict[str, pa.Array]:
    texts = {name: pc.utf8_trim(fitted(name, values, TEXT), spelling.SPACES) for name, values in columns.items()}
    texts = {name: pc.if_else(pc.equal(values, ""), None, values) for name, values in texts.items()}
    hints = msgspec.structs.replace(hints, ids={key: "text"} | hints.ids)
    numbers = [
        name
        for name, values in texts.items()
        if hints.ids.get(name, "number") == "number"
        and name not in hints.separators
        and is_number(type_named(hints.types.get(name, "float64")))
        and _all_match(values, f"{_LIKE_A_NUMBER}|{_NULL}")
    ]
    marks, doubtful = spelling.decimal_marks([(texts[name], None) for name in numbers], by_commas)
    decimal = options.decimal or (marks.pop() if len(marks) == 1 else None)
    if doubtful and not decimal:
        raise BadFile(
            f"{shown(doubtful)} could have a decimal point or a thousands separator; say which mark is the decimal one "
            "with --decimal . or --decimal ,"
        )
    for name in numbers:
        plain = spelling.plain_numbers(texts[name], decimal, None)
        texts[name] = plain if _all_match(plain, f"{_NUMBER}|{_NULL}") else texts[name]
    return {name: _typed(name, values, hints) for name, values in texts.items()}


def _typed(name: str, texts: pa.Array, hints: Hints, in_list: bool = False) -> pa.Array:
    declared, read_as = hints.types.get(name, "").removeprefix("list of " * in_list), hints.ids.get(name)
    if texts.null_count == len(texts):
        return pa.nulls(len(texts))
    if declared == "text":
        return texts
    known = pc.if_else(_matches(texts, _NULL), None, texts) if not _all_match(texts, _INTEGER) else texts
    if not in_list and known.null_count < len(known) and _all_match(known, r"(?s)\[.*\]"):
        lists = [text and spelled_value(text) for text in known.to_pylist()]
        if not any(isinstance(value, str) for value in lists):
            return from_python(name, lists)
    if not in_list and (name in hints.separators or declared.startswith("list")):
        return _split(name, texts, hints)
    if read_as in ("text", "hex") and not declared and known.null_count > texts.null_count:
        raise _ambiguous(name, texts.filter(known.is_null()), "no value, which --missing says")
    if read_as == "hex":
        return texts
    if _all_match(known, _INTEGER) or declared.startswith("int"):
        try:
            return pc.replace_substring_regex(known, r"^\+|\.0+$", "").cast(pa.int64())
        except pa.ArrowInvalid:
            pass
    if read_as in ("text", "integer") and not declared:
        if not _all_match(known, f"{_WHOLE}|0|-?[1-9]\\d{{0,14}}"):
            return texts
        if read_as == "text":
            raise _ambiguous(name, known.filter(_matches(known, _WHOLE)), 'an integer, which the type "int64" says')
        return known.cast(pa.float64()).cast(pa.int64())
    if _all_match(known, _NUMBER):
        return known.cast(pa.float64())
    if _all_match(known, "(?i:true|false)"):
        return pc.equal(pc.ascii_lower(known), "true")
    return times if not read_as and (times := _times(name, known)).type == TIME else texts


def _ambiguous(name: str, texts: pa.Array, or_else: str) -> BadFile:
    value = shown(texts.drop_null()[0].as_py())
    return BadFile(
        f'column {name!r}: {value} could be an id, which the type "text" in [catalogue.types] says, or {or_else}'
    )


def _split(name: str, texts: pa.Array, hints: Hints) -> pa.Array:
    lists = pc.split_pattern(texts, hints.separators.get(name, "|"))
    elements = pc.utf8_trim(lists.flatten(), spelling.SPACES)
    return with_elements(lists, _typed(name, pc.if_else(pc.equal(elements, ""), None, elements), hints, True))


def _declared(name: str, values: pa.Array, hints: Hints) -> pa.Array:
    """Where a file cannot say that it has booleans or lists, and for ids that only look like numbers."""
    wanted, values = type_named(hints.types[name]), fitted(name, values)
    if is_list(wanted) and values.type == TEXT:
        values = _split(name, values, hints)
    is_flag = wanted == pa.bool_() and is_number(values.type) and _all_match(values.cast(TEXT), "0|1")
    if is_flag or (wanted == TEXT and pa.types.is_integer(values.type)):
        values = values.cast(wanted)
    return fitted(name, values, wanted)
