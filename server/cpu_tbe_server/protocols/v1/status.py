"""The routes that say what is being served, and their replies."""

import time

import msgspec
from msgspec import Struct

from cpu_tbe.embedding.table import Table
from cpu_tbe.live.interface import CanaryStatus, Status, StreamStatus
from cpu_tbe.model.description import ColumnInfo, OutputInfo
from cpu_tbe.model.item_vectors import VectorsInfo
from cpu_tbe.model.model import Model
from cpu_tbe_server.protocols.http.routes import HttpRequest, Reply, Route, json_reply
from cpu_tbe_server.protocols.v1.paths import MODEL, VERSIONS
from cpu_tbe_server.service.access import Permission
from cpu_tbe_server.service.per_model import has_keys
from cpu_tbe_server.service.service import STABLE


class KeysInfo(Struct):
    type: str
    held: int
    capacity: int  # in keys
    evict: str | None
    keyless_rows: list[int]  # the only ones that an update may name by number
    linked: list[str]  # the tables in which an update must write and delete the same keys


class TableInfo(Struct, omit_defaults=True):
    format: str
    rows: int
    stored_rows: int
    dim: int
    bytes: int
    keys: KeysInfo | None = None


class FeatureInfo(Struct):
    table: str | None  # an imported model has columns that read none
    column: str
    ids: str
    pooling: str
    dim: int | None
    optional: bool
    weights: str | None


class VersionStatus(Struct):
    version: str
    state: str = "AVAILABLE"
    status: dict[str, str] = msgspec.field(default_factory=lambda: {"error_code": "OK", "error_message": ""})


class ModelInfo(Struct, kw_only=True):
    name: str
    snapshot: int
    revision: int
    oldest_revision: int
    snapshots: list[int]
    pinned: bool
    rolled_back: int | None  # the revision of the last roll-back, until `:resume`
    digest: str | None
    writable: bool
    why_not_writable: str | None
    refresh_error: str | None
    log_bytes: int
    last_update_time: float | None
    stream: StreamStatus | None
    resident_bytes: int | None
    huge_page_bytes: int | None
    evicted_keys: int  # since the server started
    head: str | None
    head_weights: dict[str, tuple[int, ...]]  # those that an update may replace, with their shapes
    source_tables: dict[str, str]
    fixed_tensors: dict[str, str]  # a digest of each tensor of a live module that was read, but takes no updates
    dense_columns: list[str]
    tables: dict[str, TableInfo]
    features: dict[str, FeatureInfo]
    id_rules: dict[str, str]
    columns: dict[str, ColumnInfo]
    outputs: dict[str, OutputInfo]
    default_outputs: tuple[str, ...]
    engine: str | None
    engine_reason: str | None
    int8_layers: tuple[str, ...]
    int16_layers: tuple[str, ...]
    vectors: dict[str, VectorsInfo]
    ready: bool  # as KServe asks it
    model_version_status: list[VersionStatus]  # as TensorFlow Serving gives it
    labels: dict[str, int]
    canary: CanaryStatus | None
    updates_go_to: int  # the stable snapshot, whichever version this describes


class ModelNames(Struct):
    models: list[str]


def describe(request: HttpRequest) -> Reply:
    """Columns, outputs, tables, features and live state."""
    return _describe(request, only_one=False)


def describe_version(request: HttpRequest) -> Reply:
    """The same, for one of the versions being served."""
    return _describe(request, only_one=True)


def _describe(request: HttpRequest, only_one: bool) -> Reply:
    served = request.served
    while True:
        (model, snapshot), status = request.current(), served.live.status()
        labels = {label: serving.snapshot for label, serving in served.versions().items()}
        numbers = [status.snapshot, *([status.canary.snapshot] if status.canary else [])]
        if set(labels.values()) == set(numbers) and labels[STABLE] == status.snapshot and snapshot in numbers:
            break
        time.sleep(0.01)  # a refresh is taking over
    definition, tables, stable = model.definition, model.tbe.tables, status.snapshot
    status = status if snapshot == stable else _of_canary(status)
    if status.stream and status.stream.problem and has_keys(model) and not request.may_list_keys():
        hidden = msgspec.structs.replace(status.stream, problem="see the server's log")  # it may quote an entry's key
        status = msgspec.structs.replace(status, stream=hidden)
    why_not = request.service.access.why_no_writes or status.why_not_writable
    info = msgspec.structs.asdict(status) | msgspec.structs.asdict(model.describe())
    info |= {
        "name": served.name,
        "model_version_status": [VersionStatus(str(n)) for n in ([snapshot] if only_one else numbers)],
        "labels": labels,
        "updates_go_to": stable,
        "ready": not request.service.health.why_not_ready(served.name),
        "writable": why_not is None,
        "why_not_writable": why_not,
        "head": definition.head.kind if definition.head else None,
        "head_weights": model.head_weights,
        "source_tables": model.source_tables,
        "fixed_tensors": dict(model.head_versions.source.fixed) if model.head_versions else {},
        "default_outputs": model.default_outputs if definition.head else (),
        "dense_columns": definition.inputs.dense_columns,
        "id_rules": model.id_rules.describe_all(),
        "tables": {name: _table_info(table) for name, table in tables.items()},
        "features": {name: _feature_info(model, name) for name in definition.inputs.features},
    }
    return json_reply(msgspec.convert(info, ModelInfo))  # which leaves out the rest of the status


def _of_canary(status: Status) -> Status:
    assert status.canary
    why_not = f"this is a canary: updates go to snapshot {status.snapshot} until it is promoted"
    history = {"oldest_revision": status.canary.revision, "log_bytes": 0, "last_update_time": None, "stream": None}
    fields = msgspec.structs.asdict(status.canary) | history
    return msgspec.structs.replace(status, **fields, why_not_writable=why_not, pinned=False, evicted_keys=0)


def _table_info(table: Table) -> TableInfo:
    info = TableInfo(table.format, table.rows, table.stored_rows, table.dim, table.nbytes)
    if key_map := table.key_map:
        settings, keyless = key_map.settings, key_map.keyless_rows.tolist()
        info.keys = KeysInfo(settings.type, key_map.count, key_map.room, settings.evict, keyless, sorted(table.linked))
    return info


def _feature_info(model: Model, name: str) -> FeatureInfo:
    f = model.definition.inputs.features[name]
    dim = model.tbe.tables[f.table].dim if f.table else None
    return FeatureInfo(f.table or None, f.column or name, f.ids, f.pooling, dim, f.optional, f.weights)


async def list_models(request: HttpRequest) -> Reply:
    """The names of the models."""
    return json_reply(ModelNames(list(request.service.models)))


ROUTES = [
    Route("GET", MODEL, Permission.READ, describe, ModelInfo),
    *(Route("GET", path, Permission.READ, describe_version, ModelInfo) for path in VERSIONS),
    Route("GET", "/v1/models", Permission.READ, list_models, ModelNames),
]
