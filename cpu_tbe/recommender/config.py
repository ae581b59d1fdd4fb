"""A recommender's TOML file. Needs no Numba."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from cpu_tbe.errors import ConfigError, InvalidInput, printable
from cpu_tbe.snapshot.config import Settings

MAX_K = 10_000


class Reading(Settings, frozen=True, kw_only=True):
    """The flags of `cpu-tbe score` that settle an ambiguous file."""

    separator: str | None = None
    columns: tuple[str, ...] | None = None
    skip_lines: Annotated[int, msgspec.Meta(ge=0)] = 0
    encoding: str | None = None
    decimal: str | None = None
    missing: tuple[str, ...] = ()
    quoting: bool | None = None
    backslash_escapes: bool | None = None


class CatalogueConfig(Settings, frozen=True, kw_only=True):
    file: str
    key: str
    types: dict[str, str] = msgspec.field(default_factory=dict)
    reading: Reading = Reading()


class RetrieveConfig(Settings, frozen=True, kw_only=True):
    model: str
    query: str = "query"
    item: str = "item"
    count: Annotated[int, msgspec.Meta(ge=1, le=MAX_K)] = 500
    metric: Literal["dot", "cosine"] = "dot"
    format: str = "int8"


class RankConfig(Settings, frozen=True, kw_only=True):
    model: str
    output: str | None = None  # None: the model's first


class RecommenderConfig(Settings, frozen=True, kw_only=True):
    catalogue: CatalogueConfig
    retrieve: RetrieveConfig | None = None
    rank: RankConfig | None = None

    @property
    def roots(self) -> dict[str, Path]:
        """The folder of each model, by its part."""
        return {name: Path(part.model) for name, part in (("retrieve", self.retrieve), ("rank", self.rank)) if part}

    def check_parts(self, numbers: Mapping[str, int | None]) -> None:
        """Refuse a snapshot's number for a part that it lacks."""
        if absent := [part for part, number in numbers.items() if number is not None and part not in self.roots]:
            raise InvalidInput(f"the recommender has no [{absent[0]}]")


def is_recommender(path: Path) -> bool:
    return path.suffix.lower() == ".toml" and not path.is_dir()


def read_config(path: str | os.PathLike[str]) -> RecommenderConfig:
    """With its paths made absolute; they start from its folder."""
    where, folder = printable(os.fspath(path)), Path(os.path.abspath(path)).parent
    try:
        written: dict[str, Any] = tomllib.loads(Path(path).read_text("utf-8-sig"))
        if "catalogue" not in written:
            raise ConfigError("it has no [catalogue], as a recommender must; a model is named by its snapshot's folder")
        config = msgspec.convert(written, RecommenderConfig)
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"cannot use {where}: {getattr(error, 'strerror', None) or error}") from None
    if not config.roots:
        raise ConfigError(f"{where} needs [retrieve], [rank] or both")
    replace, file = msgspec.structs.replace, config.catalogue.file
    roots = {part: os.path.abspath(folder / root.expanduser()) for part, root in config.roots.items()}
    return RecommenderConfig(
        catalogue=replace(config.catalogue, file=file if "://" in file else str(folder / os.path.expanduser(file))),
        retrieve=config.retrieve and replace(config.retrieve, model=roots["retrieve"]),
        rank=config.rank and replace(config.rank, model=roots["rank"]),
    )
