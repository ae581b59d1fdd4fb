"""CSV, TSV and their relatives. Every column is read as text."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from cpu_tbe.arrays import Ints
from cpu_tbe.batch import spelling
from cpu_tbe.batch import tokenizer as t
from cpu_tbe.batch.layout import Layout, find_layout
from cpu_tbe.batch.lines import Text, cut, next_records
from cpu_tbe.batch.rows import BadFile, Pieces, ReadOptions, Reject, Rows, Wanted
from cpu_tbe.batch.sources import OpenFile
from cpu_tbe.errors import shown

_PROBLEMS = {
    t.OPEN_QUOTE: "a quote opens a value and does not close it; if quotes are ordinary characters, pass --no-quoting",
    t.QUOTED_ROWS: "a quoted value holds what look like whole rows; pass --quoting if it does, or else --no-quoting",
    t.SURPLUS: "the row has a value beyond the last named column",
    t.EMPTY: "every value is empty; say whether such a row is data with --empty-rows score or --empty-rows skip",
}


@dataclass(frozen=True)
class DelimitedPiece:
    file: str
    text: Text
    layout: Layout
    wanted: Wanted
    options: ReadOptions
    title_lines: int = 0

    @property
    def share(self) -> float:
        return self.text.share

    def parse(self) -> Rows:
        rows, options, numeric = self.unchanged(), self.options, self.wanted.numeric
        is_ascii = self.text.content.isascii()
        for name, column in rows.columns.items():
            column = spelling.without_markers(column if is_ascii else spelling.plain_spaces(column), options.missing)
            if name in numeric:
                column = spelling.plain_numbers(column, options.decimal, numeric[name])
            rows.columns[name] = column
        rows.columns = pa.table(rows.columns)
        return rows

    def unchanged(self) -> Rows:
        """The rows with their text as it came, and the model's columns as {name: array}."""
        layout = self.layout
        used = sorted(set(layout.positions.values()))
        slots = np.full(max(layout.widths), t.UNNAMED)
        slots[: len(layout.names)], slots[used] = t.UNWANTED, np.arange(len(used))
        records = t.Records(self.text.content, layout.dialect, slots, layout.header)
        status, lines = records.table[:, t.STATUS], records.table[:, t.LINE] + self.text.first_line
        fits = np.isin(records.table[:, t.FIELDS], layout.widths)
        if self.options.empty_rows is not None:
            status[(status == t.EMPTY) & fits] = t.DATA if self.options.empty_rows == "score" else t.BLANK
        status[(status == t.EMPTY) & ~fits] = t.BLANK
        good = (status == t.DATA) & fits

        def reject(record: int, column: str | None, problem: str) -> Reject:
            text = records.raw(record).decode(errors="backslashreplace")
            return Reject(self.file, "line", int(lines[record]), column, problem, text)

        malformed = np.flatnonzero(~good & (status != t.BLANK)).tolist()
        rejects = [reject(record, None, self._problem(records, record)) for record in malformed]
        chosen = np.flatnonzero(good)
        columns = records.columns(chosen)
        if not self.text.content.isascii() and (spoiled := _not_utf8(columns, chosen)):
            for record, (slot, value) in spoiled.items():
                problem = f"{shown(value)} is not UTF-8; name the file's encoding, as in --encoding cp1252"
                rejects.append(reject(record, layout.names[used[slot]].strip(), problem))
            chosen = np.setdiff1d(chosen, list(spoiled))
            columns = records.columns(chosen)
        by_position = dict(zip(used, columns, strict=True))
        named = {name: by_position[position] for name, position in layout.positions.items()}
        return Rows(
            self.file,
            "line",
            lines[chosen],
            {name: named[name] for name in self.wanted.inputs if name in named},
            {name: named[name] for name in (*self.wanted.extra, *self.wanted.optional) if name in named},
            lambda row: records.raw(chosen[row]).decode(errors="backslashreplace"),
            rejects,
            self.title_lines + int((status == t.BLANK).sum()),
        )

    def _problem(self, records: t.Records, record: int) -> str:
        fields, status = records.table[record, [t.FIELDS, t.STATUS]].tolist()
        if status == t.OPEN_QUOTE or (fields in self.layout.widths and status in _PROBLEMS):
            return _PROBLEMS[status]
        found = shown(records.raw(record)[:100].decode(errors="replace"), 60)
        advice = "; --skip-lines passes over a title" * (not self.layout.header and fields == 1)
        return f"{found} has {fields} field{'s' * (fields != 1)}, not {max(self.layout.widths)}{advice}"


def _not_utf8(columns: list[pa.Array], records: Ints) -> dict[int, tuple[int, bytes]]:
    """{record: (slot, value)}. Such a value would hash or match as another id, silently."""
    spoiled: dict[int, tuple[int, bytes]] = {}
    for slot, column in enumerate(columns):
        try:
            column.validate(full=True)
        except pa.ArrowInvalid:
            for record, value in zip(records.tolist(), column.view(pa.binary()).to_pylist(), strict=True):
                if value.decode(errors="ignore").encode() != value:
                    spoiled.setdefault(record, (slot, value))
    return spoiled


def _settle_empty_rows(layout: Layout, wanted: Wanted, options: ReadOptions) -> ReadOptions:
    """A row of bare separators is a spreadsheet's blank row, unless it could as well be data that is all missing."""
    config = wanted.config
    only_inputs = len(layout.names) == sum(name in layout.positions for name in wanted.inputs)
    may_be_empty = (not config.dense or config.dense.missing is not None) and all(
        own.missing is not None or own.separator for own in config.features.values()
    )
    return options if options.empty_rows or (only_inputs and may_be_empty) else replace(options, empty_rows="skip")


def _settle_decimal(first: DelimitedPiece) -> ReadOptions:
    """The decimal mark is the one that the first piece's numbers prove it to be."""
    options, numeric = first.options, first.wanted.numeric
    if options.decimal:
        return options
    columns = first.unchanged().columns
    marks, doubtful = spelling.decimal_marks((columns[name], numeric[name]) for name in numeric if name in columns)
    # Semicolons are what spreadsheets write where the comma is the decimal mark and the point groups digits.
    if doubtful and marks != {","} and ("," in marks or (not marks and first.layout.dialect.separator == ord(";"))):
        raise BadFile(
            f"{first.file}: {shown(doubtful)} could have a decimal point or a thousands separator; "
            "say which mark is the decimal one with --decimal . or --decimal ,"
        )
    return replace(options, decimal="," if "," in marks else ".") if len(marks) == 1 else options


def delimited_pieces(file: OpenFile, line: int, wanted: Wanted, options: ReadOptions) -> Pieces:
    name = file.source.name
    head = next_records(file, line, None)
    layout = find_layout(head, name, line, wanted, options)
    file.stream.skip(layout.data_start)
    line += t.count_lines(head[: layout.data_start])
    options = _settle_empty_rows(layout, wanted, options)
    options = _settle_decimal(DelimitedPiece(name, Text(head[layout.data_start :], line, 0), layout, wanted, options))
    quoted_by = layout.dialect.separator if layout.dialect.quoting else None
    for number, text in enumerate(cut(file, line, quoted_by, wanted.rows_per_piece)):
        yield DelimitedPiece(name, text, layout, wanted, options, 0 if number else layout.title_lines)
