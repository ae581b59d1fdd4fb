"""A recommender in this process."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from cpu_tbe.catalogue.changes import ItemChange
from cpu_tbe.errors import SnapshotError
from cpu_tbe.model.model import Model
from cpu_tbe.recommender.config import RecommenderConfig, read_config
from cpu_tbe.recommender.editor import Editor, Sharing
from cpu_tbe.recommender.files import FileWatch, describe, first_items, write_parquet
from cpu_tbe.recommender.messages import ItemsUpdated, Recommendations, RecommenderInfo, RecommendRequest
from cpu_tbe.recommender.parts import RANK, RETRIEVE, Member, Members
from cpu_tbe.recommender.staging import checked
from cpu_tbe.snapshot.root import Root, Snapshot


class Recommender:
    """A catalogue of items, with a model that retrieves, a model that ranks, or both.

    Get one from `load`. Every method is safe to call from any thread. Changes stay in this process; a server keeps
    its own on disk.
    """

    def __init__(
        self,
        config: RecommenderConfig,
        snapshots: Mapping[str, Snapshot],
        threads: int | None,
        items: ItemChange | None = None,
    ) -> None:
        self._config, self._threads, self._watch = config, threads, FileWatch(config.catalogue.file)
        members = self._members(snapshots, {})
        items = items or first_items(config, members)
        self._editor, self._file = Editor.of(config, members, items, Sharing()), items.file
        self.readers = self._editor.readers
        del items
        pa.default_memory_pool().release_unused()

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, threads: int | None = None) -> "Recommender":
        """Read a recommender's TOML file, load its models' newest snapshots, and compute every item's vector.

        Raises `ConfigError` if the parts do not fit each other, and `InvalidInput` for an unreadable item.
        """
        config = read_config(path)
        return cls(config, {part: Root(root).newest() for part, root in config.roots.items()}, threads)

    def _members(self, snapshots: Mapping[str, Snapshot], old: Members) -> Members:
        """Two parts with one snapshot share a model, and one that is loaded already is kept, with its updates."""
        models = {member.model.manifest.digest: member.model for member in old.values() if member.model.manifest}
        for snapshot in snapshots.values():
            if snapshot.manifest.digest not in models:
                models[snapshot.manifest.digest] = Model.load(snapshot.folder, threads=self._threads)
        return {part: Member(models[each.manifest.digest], each.number) for part, each in snapshots.items()}

    @property
    def retriever(self) -> Model | None:
        """The model that retrieves. After its `update`, the vectors that change are recomputed in the background."""
        return member.model if (member := self._editor.parts.members.get(RETRIEVE)) else None

    @property
    def ranker(self) -> Model | None:
        return member.model if (member := self._editor.parts.members.get(RANK)) else None

    def recommend(
        self,
        context: Mapping[str, Any] | None = None,
        k: int = 10,
        *,
        filter: Mapping[str, Any] | None = None,
        exclude: Collection[int | str] | None = None,
        exclude_columns: Sequence[str] | None = None,
        fields: Sequence[str] | None = None,
        explain: bool = False,
        candidates: Collection[int | str] | None = None,
        like: int | str | None = None,
        rank: bool = True,
    ) -> Recommendations:
        """The `k` best items for `context`, which is {column: value} for one user.

        Only items that pass `filter` come back, and none whose key is in `exclude` or in one of the context's
        `exclude_columns`. `fields` names columns to return. `candidates` ranks just those keys, `like` finds items like
        that one, and `rank=False` only retrieves. `explain` adds retrieval scores and what the ranker was given.
        Raises `InvalidInput` for an unknown column or operator, or a value that does not fit.
        """
        given: Any = context, k, filter, exclude, exclude_columns, fields, explain, candidates, like, rank
        return self.readers.recommend(RecommendRequest(*given))

    def update(self, items: Any = None, *, delete: Collection[int | str] | None = None) -> ItemsUpdated:
        """Add or change `items`, and remove the keys in `delete`, all or nothing.

        `items` is a list of {column: value} or a data frame, with the key. Columns that are left out keep their values.
        Raises `InvalidInput` for an unknown column, a value of another type, or an item that a model cannot read.
        """
        editor, change = self._editor, ItemChange.of(self._config.catalogue.key, items, delete)
        with editor.writes.exclusive():
            return editor.change(checked(editor.parts, change, strict=True), lambda: editor.lock.revision + 1)

    def refresh(self, *, retrieve: int | None = None, rank: int | None = None) -> dict[str, int]:
        """Let the snapshots of these numbers, or else the newest, take over together. Returns each part's number.

        If one cannot read the catalogue, this raises `InvalidInput` or `ConfigError`, and nothing changes.
        """
        editor, roots, numbers = self._editor, self._config.roots, {RETRIEVE: retrieve, RANK: rank}
        self._config.check_parts(numbers)
        with editor.maintenance.exclusive():
            old = editor.parts.members
            chosen = {part: _numbered(Root(root), numbers[part]) for part, root in roots.items()}
            members = self._members(chosen, old)
            editor.take(members, [part for part in members if members[part].model is not old[part].model])
            return editor.parts.snapshots.copy()

    def item(self, key: int | str) -> dict[str, Any]:
        """Its columns, with a time as ISO 8601 text. Raises `UnknownItem` if there is none."""
        return self.readers.item(key)

    def describe(self) -> RecommenderInfo:
        """The catalogue's columns and counts, and the columns that each model takes."""
        return describe(self.readers, self._watch, self._file)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write one revision of the catalogue as Parquet. Recommendations go on meanwhile, and updates wait."""
        with self._editor.writes.exclusive():
            write_parquet(self._editor.parts.catalogue, Path(path), {})


def _numbered(root: Root, number: int | None) -> Snapshot:
    if number is not None and number not in root.folders():
        raise SnapshotError(f"there is no snapshot {number} in {root.path}")
    return root.newest() if number is None else Snapshot.at(number, root.folders()[number])
