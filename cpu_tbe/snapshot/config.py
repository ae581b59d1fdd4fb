"""How raw columns become a model's inputs. This is the form that a manifest stores."""

import itertools
import math
from typing import Literal

import msgspec

from cpu_tbe.errors import ConfigError, shown

IdKind = Literal["row", "int", "hex", "hash", "vocab", "bucket", "integer", "number", "key", "double"]
NOT_IDS = ("integer", "number", "double")  # an imported model takes these as they are
PerColumn = float | list[float]  # one number for all dense columns, or one for each
MAX_LENGTH = 1 << 24


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """Unknown keys are refused: a setting that was silently ignored would give silently wrong scores."""


class DenseConfig(Settings, frozen=True, kw_only=True):
    """A value x, or `missing` in its absence, becomes (ln(x + log_shift) + shift) * scale."""

    columns: list[str]
    missing: PerColumn | None = None
    log_shift: PerColumn | None = None  # None: no logarithm
    shift: PerColumn = 0.0
    scale: PerColumn = 1.0
    optional: bool = False

    def check(self) -> None:
        for key in ("missing", "log_shift", "shift", "scale"):
            value = getattr(self, key)
            if isinstance(value, list) and len(value) != len(self.columns):
                raise ConfigError(f"dense.{key} has {len(value)} entries for {len(self.columns)} columns")
            if value is not None and not all(map(math.isfinite, value if isinstance(value, list) else [value])):
                raise ConfigError(f"dense.{key} must be finite, not {shown(value)}")
        if self.optional and self.missing is None:
            raise ConfigError("dense.optional needs dense.missing, the value that an absent column stands for")
        for number, column in enumerate(self.columns):
            missing, log_shift = self.of("missing", number), self.of("log_shift", number)
            if missing + log_shift <= 0:
                raise ConfigError(
                    f"dense.missing + dense.log_shift must be above 0 to have a logarithm; for {column!r} it is "
                    f"{missing + log_shift:g}"
                )

    def of(self, key: str, column: int) -> float:
        """A setting's value for one column; NaN where it is not set."""
        value = getattr(self, key)
        return float(math.nan if value is None else value[column] if isinstance(value, list) else value)


class FeatureConfig(Settings, frozen=True, kw_only=True):
    table: str = ""  # only an imported model has columns that read none
    column: str | None = None  # None: the feature's own name
    ids: IdKind = "row"
    pooling: Literal["sum", "mean", "none"] = "sum"  # "none": an imported model reads each value
    missing: int | None = None  # the row that a null or empty value reads; -1 for none
    optional: bool = False
    separator: str | None = None  # between several values in one cell
    weights: str | None = None  # a column with a weight for each value
    unknown: Literal["error", "skip"] | int = (
        "error"  # for a value outside the vocabulary or the keys; a number is a row
    )
    boundaries: list[float] | None = None
    padding: int | None = None  # the row that is left out of every bag, and out of a mean's count

    length: int | None = None  # how many values the model takes; of a bag that is pooled, at most
    pad: Literal["left", "right"] | None = None  # where `padding` fills a shorter list
    keep: Literal["first", "last"] | None = None  # which end of a longer list stays
    rows: int | None = None  # how many ids there are, if not one for each row of the table
    first_row: int = 0  # of the table, for a field that has a range of a shared one

    @property
    def is_bag(self) -> bool:
        return self.pooling != "none"

    @property
    def stand_in_rows(self) -> set[int]:
        """Those that it reads for missing, unknown and padding values."""
        return {row for row in (self.missing, self.unknown, self.padding) if isinstance(row, int) and row >= 0}

    def check(self, name: str, rows: int) -> None:
        key = f"features.{name}"
        if self.length is not None and not 1 <= self.length <= MAX_LENGTH:
            raise ConfigError(f"{key}.length must be from 1 to {MAX_LENGTH:,}, not {self.length}")
        if (self.pad or self.keep) and self.length is None:
            raise ConfigError(f"{key}.{'pad' if self.pad else 'keep'} needs {key}.length")
        if self.pad and (self.padding is None or self.is_bag):
            raise ConfigError(
                f"{key}.pad needs {key}.padding, the id that fills a short list, and a model that does not pool it"
            )
        if self.ids in NOT_IDS:
            if self.table or self.boundaries is not None or self.unknown != "error" or self.weights:
                raise ConfigError(f'{key}: with ids = "{self.ids}" it has no table, boundaries, unknown or weights')
            if (self.missing or 0) < -1:
                raise ConfigError(f"{key}.missing cannot be below -1")
        else:
            self._check_rows(key, rows)
        if self.separator is not None and (len(self.separator) != 1 or not self.separator.isascii()):
            raise ConfigError(f'{key}.separator must be one ASCII character, such as "|", not {shown(self.separator)}')

    def _check_rows(self, key: str, rows: int) -> None:
        for setting in ("missing", "unknown", "padding"):
            row = getattr(self, setting)
            if isinstance(row, int) and not -1 <= row < rows:
                raise ConfigError(
                    f"{key}.{setting} is {row}, but must be a row of {self.table!r}, in [0, {rows}), or -1 for none"
                )
        if self.unknown != "error" and self.ids not in ("vocab", "key"):
            raise ConfigError(f'{key}.unknown applies only to ids = "vocab" or "key"')
        if (self.boundaries is not None) != (self.ids == "bucket"):
            raise ConfigError(f'{key}: ids = "bucket" and boundaries go together')
        if self.boundaries is not None:
            ordered = all(low < high for low, high in itertools.pairwise(self.boundaries))
            if not ordered or not all(map(math.isfinite, self.boundaries)):
                raise ConfigError(f"{key}.boundaries must be finite and increasing")
            if len(self.boundaries) >= rows:
                raise ConfigError(
                    f"{key}.boundaries make {len(self.boundaries) + 1} buckets, but {self.table!r} has {rows} rows"
                )


class InputConfig(Settings, frozen=True, kw_only=True):
    features: dict[str, FeatureConfig]  # in the order in which the head sees them
    dense: DenseConfig | None = None
    columns: list[str] | None = None  # every known column, in the order of a file that has no header

    @property
    def dense_columns(self) -> list[str]:
        return self.dense.columns if self.dense else []

    def columns_of(self, feature: str) -> list[str]:
        """The column of a feature's ids, then that of its weights if it has any."""
        config = self.features[feature]
        return [config.column or feature, *([config.weights] if config.weights else [])]

    def used_columns(self) -> list[str]:
        return list(dict.fromkeys(itertools.chain(self.dense_columns, *map(self.columns_of, self.features))))

    def check(self) -> None:
        if not self.features:
            raise ConfigError("features is empty; a model needs at least one")
        if self.dense:
            self.dense.check()
        if self.columns is not None:
            listed = set(self.columns)
            if len(listed) != len(self.columns):
                raise ConfigError(f"columns lists {next(c for c in self.columns if self.columns.count(c) > 1)!r} twice")
            if absent := [column for column in self.used_columns() if column not in listed]:
                raise ConfigError(f"columns must list every column that the model reads, but lacks {absent[0]!r}")
