"""Working out a delimited file's separator and header from the columns that the model expects."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cpu_tbe.datafiles import tokenizer as t
from cpu_tbe.datafiles.rows import BadFile, ReadOptions, WantedColumns, normalized
from cpu_tbe.datafiles.tokenizer import Dialect, Records, fields_of
from cpu_tbe.errors import shown

HIVE_SEPARATOR = 1
STAND_IN = "\x1f"  # takes the place of a separator of several bytes
_SEPARATORS = b",\t;|\x01"
_GENERATED_NAMES = r"(_c0|f0|V1|X1|column_?[01])(,(_c|f|V|X|column_?)\d+)*"  # by Spark, Arrow, R and Polars
_HEADER_WITHIN = 100  # records
MAX_COLUMNS = 100_000
_NO_SLOTS = np.empty(0, np.int64)
_LAYOUT_ADVICE = (
    "--columns names the columns of a file in order, and --skip-lines passes over a header or a title. "
    "A file that is not CSV, TSV, JSON Lines or Parquet cannot be read."
)


@dataclass(frozen=True)
class TextLayout:
    dialect: Dialect
    names: Sequence[str]  # less any unnamed ones at the end
    widths: tuple[int, ...]  # how many fields a row may have
    positions: dict[str, int]  # of the wanted columns
    header: bytes  # empty if there is none
    data_start: int  # in bytes
    title_lines: int


class _Sample:
    """The first records, as one separator would split them."""

    def __init__(self, text: bytes, separator: int, options: ReadOptions) -> None:
        quoting = t.ESCAPED_QUOTES if options.backslash_escapes else t.DOUBLED_QUOTES
        # Most tab-separated files are written without quoting, so there a quote is often just a character.
        in_doubt = options.quoting is None and separator in (ord("\t"), HIVE_SEPARATOR)
        self.dialect = Dialect(separator, t.NO_QUOTES if options.quoting is False else quoting, in_doubt)
        self.text, self.records = text, Records(text, Dialect(separator, self.dialect.quoting), _NO_SLOTS, b"", 1000)
        self.filled = np.flatnonzero(np.isin(self.records.table[:, t.STATUS], (t.DATA, t.FIRST_ONLY))).tolist()

    def fields(self, record: int) -> list[str]:
        too_wide = self.records.table[record, t.FIELDS] > MAX_COLUMNS
        return [] if too_wide else fields_of(self.records.raw(record), self.dialect)

    def usual_width(self, first: int = 0) -> int:
        widths = Counter(int(self.records.table[record, t.FIELDS]) for record in self.filled if record >= first)
        return widths.most_common(1)[0][0] if widths else 0

    def best_header(self, known: set[str], required: set[str]) -> tuple[int, int]:
        """How many known names the likeliest header has, and its record: the first that has all it needs."""
        best, any_name = (0, 0), re.compile(rf"(?<![a-z0-9])({'|'.join(map(re.escape, known))})(?![a-z0-9])")
        for record in self.filled[:_HEADER_WITHIN]:
            text = normalized(self.records.raw(record).decode(errors="replace"))
            if any_name.search(text):  # cheaper than splitting it
                names = set(map(normalized, _names(self.fields(record), known)))
                best = max(best, (len(names & known), record), key=lambda entry: entry[0])
                # A title may be a lone word that is also the name of the model's only column.
                if names & known and required <= names and (len(names) > 1 or self.usual_width(record + 1) <= 1):
                    return len(names & known), record
        return best

    def widths(self, names: Sequence[str], full: int, first: int) -> tuple[int, ...]:
        """Some programs end every row, or only the header, with a separator. Such a field must stay empty."""
        usual = self.usual_width(first)
        rows = [record for record in self.filled if record >= first][:20]
        if usual > full and not any("".join(self.fields(record)[len(names) :]).strip() for record in rows):
            return (usual,)
        return tuple(range(len(names), full + 1))


def _names(header: list[str], known: set[str]) -> list[str]:
    """NumPy and others write the header as a comment, and RecBole puts a type after each name."""
    bare = [re.sub(r"^#|:(token|float)(_seq)?$", "", name) for name in header]
    return [
        new if normalized(name) not in known and normalized(new) in known else name
        for name, new in zip(header, bare, strict=True)
    ]


def _looks_like_a_header(sample: _Sample, wanted: WantedColumns) -> bool:
    """Whether the first row may be a header with other names than the model's. Hashed, it would pass for data."""
    first, *others = (sample.fields(record) for record in sample.filled[:20])
    joined = ",".join(first)
    if joined == ",".join(map(str, range(len(first)))):  # pandas numbers columns that have no names
        return len(first) > 1 and any(re.search("[A-Za-z]", "".join(row)) for row in others)
    if re.fullmatch(_GENERATED_NAMES, joined):
        return not any(re.fullmatch(_GENERATED_NAMES, ",".join(row)) for row in others[:1])
    any_name = re.compile(rf"(?<![a-z])({'|'.join(re.escape(normalized(name)) for name in wanted.known)})(?![a-z])")

    def words(text: str) -> str:
        return normalized(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", text))

    has_digits = re.search(r"\d", any_name.sub("", words(joined)))
    if has_digits or "" in first[1:] or not wanted.textual.issuperset(wanted.inputs):
        return False
    for name, *values in zip(first, *(row for row in others if len(row) == len(first)), strict=True):
        if name and len(values) > 1 and all(re.search(r"\d", value) for value in values):
            return True
        if any_name.search(words(name)) and not any(any_name.search(words(value)) for value in values):
            return True
    return False


def find_layout(text: bytes, file: str, first_line: int, wanted: WantedColumns, options: ReadOptions) -> TextLayout:
    """`text` is the first whole records of a file, and is not blank."""
    declared = re.match(rb'"?sep=([^\r\n"])"?[ \t,;]*[\r\n]', text, re.IGNORECASE)  # Excel's hint
    separators = (options.separator or "").encode() or (declared[1] if declared else _SEPARATORS)
    samples = [_Sample(text, mark, options) for mark in separators if mark in text or mark == separators[0]]
    if options.columns is not None:
        return _without_header(samples, options.columns, file, first_line, wanted, False)
    known = set(map(normalized, wanted.known))
    headers = [(*sample.best_header(known, set(map(normalized, wanted.required))), sample) for sample in samples]
    matches, record, sample = max(headers, key=lambda entry: (entry[0], entry[2].usual_width()))
    listed = wanted.config.columns
    # One value that happens to equal a column's name does not make a header of a later row.
    if listed and (not matches or (matches == 1 < len(wanted.required) and record != sample.filled[0])):
        return _without_header(samples, listed, file, first_line, wanted, not options.skip_lines)
    if not matches:
        opening = shown(text.lstrip()[:200].splitlines()[0].decode(errors="replace"))
        raise BadFile(
            f"{file} has no header that names the model's columns, such as {shown(wanted.inputs[0])}; it starts with "
            f"{opening}. --separator sets the separator; {_LAYOUT_ADVICE}"
        )
    fields = _names(sample.fields(record), known)
    later = next((sample.records.raw(row) for row in sample.filled if row > record), b"")
    is_numbered = re.match(rb'"\d+"', later) and later[-1] != sample.dialect.separator
    if is_numbered and sample.usual_width(record + 1) == len(fields) + 1:
        fields = ["", *fields]  # R's write.table gives the column of row numbers no name
    names = fields[: max(position for position, name in enumerate(fields) if name.strip()) + 1]
    positions = wanted.locate(names, file, "--columns and --skip-lines 1 replace a header.")
    table = sample.records.table
    start = int(table[record + 1, t.START]) if record + 1 < len(table) else len(text)
    widths, header = sample.widths(names, len(fields), record + 1), sample.records.raw(record)
    return TextLayout(sample.dialect, names, widths, positions, header, start, int(table[record, t.LINE]))


def _without_header(
    samples: list[_Sample], names: Sequence[str], file: str, first_line: int, wanted: WantedColumns, may_have_one: bool
) -> TextLayout:
    def fitting_rows(sample: _Sample) -> int:
        return int(np.isin(sample.records.table[:, t.FIELDS], sample.widths(names, len(names), 0)).sum())

    # Hive and Spark leave a partition's columns out of its files; Polars does not.
    rest = [name for name in names if name not in wanted.partition]
    whole = (sample.fields(sample.filled[0]) for sample in samples if sample.usual_width() == len(names))
    if any(0 < len(rest) == sample.usual_width() for sample in samples) and not any(
        set(row) & set(wanted.partition.values()) for row in whole
    ):
        names = rest
    sample = max(samples, key=lambda sample: (fitting_rows(sample), sample.usual_width()))
    if len(names) == 1:  # any separator that the rows lack would fit, and hide their other columns
        sample = max(samples, key=_Sample.usual_width)
    if sample.filled and not fitting_rows(sample):
        line = first_line + int(sample.records.table[sample.filled[0], t.LINE])
        raise BadFile(
            f"{file} has no header that names the model's columns, and from line {line} its rows have "
            f"{sample.usual_width()} fields, not the {len(names)} of {shown(list(names), 60)}. "
            f"--separator sets the separator; {_LAYOUT_ADVICE}"
        )
    first = sample.filled[0] if sample.filled else None
    named = first is not None and list(map(normalized, sample.fields(first))) == list(map(normalized, names))
    header = sample.records.raw(first) if named and first is not None else b""
    if may_have_one and first is not None and not named and _looks_like_a_header(sample, wanted):
        raise BadFile(
            f"{file}: {shown(sample.fields(first))} could be a row or a header with other names; pass "
            f"--columns {shown(','.join(names), 60)} if it is a row, or else --skip-lines {first + 1}"
        )
    positions = wanted.locate(names, file, "Without a header, the names come from the model's config or --columns.")
    return TextLayout(sample.dialect, names, sample.widths(names, len(names), 0), positions, header, 0, 0)
