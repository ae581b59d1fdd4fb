"""The options of every command that reads a data file."""

from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from cpu_tbe.datafiles.rows import ReadOptions

EmptyRows = StrEnum("EmptyRows", ["skip", "score"])


def option_in(panel: str, help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, show_default=False, **settings)


_reading = partial(option_in, "Ambiguous input")


@dataclass
class Reading:
    separator: Annotated[str | None, _reading("Between fields, such as ; or :: or tab.", metavar="TEXT")] = None
    columns: Annotated[str | None, _reading("The columns of a file with no header.", metavar="A,B,...")] = None
    skip_lines: Annotated[int, _reading("Pass over the first lines of each file.", min=0, metavar="N")] = 0
    encoding: Annotated[str | None, _reading("If not UTF-8 or UTF-16, such as cp1252.", metavar="NAME")] = None
    decimal: Annotated[str | None, _reading("The decimal mark: . or ,", metavar="MARK")] = None
    missing: Annotated[list[str] | None, _reading("Text for no value, such as NA. Repeatable.", metavar="TEXT")] = None
    quoting: Annotated[bool | None, _reading('Whether " encloses fields.', "--quoting/--no-quoting")] = None
    backslash_escapes: Annotated[
        bool | None, _reading('Whether \\" is a quote inside quotes.', "--backslash-escapes/--no-backslash-escapes")
    ] = None
    verbatim: Annotated[
        list[str] | None, _reading("Take text such as 12.0 or NA here as an id. Repeatable.", metavar="COLUMN")
    ] = None
    parse: Annotated[list[str] | None, _reading("Read 12.0 as 12, [1, 2] as a list. Repeatable.", metavar="COLUMN")] = (
        None
    )
    ignore_table_log: Annotated[
        bool, _reading("Read every file of a Delta, Iceberg or Hudi table.", "--ignore-table-log")
    ] = False
    empty_rows: Annotated[EmptyRows | None, _reading("What to do with a row of bare separators.")] = None

    def options(self) -> "ReadOptions":
        from cpu_tbe.datafiles.rows import ReadOptions

        return ReadOptions(
            separator="\t" if self.separator in ("tab", "\\t") else self.separator,
            columns=None if self.columns is None else tuple(name.strip() for name in self.columns.split(",")),
            skip_lines=self.skip_lines,
            encoding=self.encoding,
            decimal=self.decimal,
            missing=tuple(self.missing or ()),
            quoting=self.quoting,
            backslash_escapes=self.backslash_escapes,
            verbatim=tuple(self.verbatim or ()),
            parse=tuple(self.parse or ()),
            empty_rows=self.empty_rows and self.empty_rows.value,
        )
