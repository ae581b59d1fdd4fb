"""A model's columns and outputs as TensorFlow Serving describes a signature. It writes 64-bit numbers as text."""

from collections.abc import Iterable

from msgspec import Struct

from cpu_tbe.model.model import Model
from cpu_tbe_server.protocols.http.routes import HttpRequest, Reply, Route, json_reply
from cpu_tbe_server.protocols.v1.messages import DEFAULT_SIGNATURE
from cpu_tbe_server.protocols.v1.paths import MODEL, at_each_version
from cpu_tbe_server.service.access import Permission
from cpu_tbe_server.service.per_model import output_shapes, sample_inputs

_DTYPES = {"number": "DT_FLOAT", "double": "DT_DOUBLE", "integer": "DT_INT64"}  # of columns
_OUTPUT_DTYPES = {"float32": "DT_FLOAT", "float64": "DT_DOUBLE", "int64": "DT_INT64", "bool": "DT_BOOL"}


class Dim(Struct):
    size: str
    name: str = ""


class TensorShape(Struct):
    dim: list[Dim]
    unknown_rank: bool = False


class TensorInfo(Struct):
    dtype: str
    tensor_shape: TensorShape
    name: str


class SignatureDef(Struct):
    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]
    method_name: str = "tensorflow/serving/predict"


class ModelSpec(Struct):
    name: str
    signature_name: str
    version: str


class Metadata(Struct):
    model_spec: ModelSpec
    metadata: dict[str, dict[str, dict[str, SignatureDef]]]


def _tensor(name: str, dtype: str, sample: Iterable[int | str]) -> TensorInfo:
    sizes = [-1, *(size if isinstance(size, int) else -1 for size in sample)]
    return TensorInfo(dtype, TensorShape([Dim(str(size)) for size in sizes]), f"{name}:0")


def _inputs(model: Model) -> dict[str, TensorInfo]:
    config, tensors = model.definition.inputs, {}
    read_by_column = {config.columns_of(name)[0]: read for name, read in sample_inputs(model).items()}
    for name, column in model.describe().columns.items():
        read = read_by_column.get(name)
        dtype = "DT_BOOL" if read and read.kind == "bool" else _DTYPES.get(column.type, "DT_STRING")
        if read and not (column.pad or column.keep):
            tensors[name] = _tensor(name, dtype, read.shape)
        else:
            tensors[name] = _tensor(name, dtype, [-1] * column.list)
    return tensors


async def metadata(request: HttpRequest) -> Reply:
    """The columns and the default outputs of `:predict`, as TensorFlow Serving gives them."""
    model, snapshot = request.current()
    names = model.default_outputs if model.definition.head else ()
    types, shapes = model.output_types, output_shapes(model)
    outputs = {name: _tensor(name, _OUTPUT_DTYPES[types[name].name], shapes[name]) for name in names}
    signatures = {"signature_def": {DEFAULT_SIGNATURE: SignatureDef(_inputs(model), outputs)}}
    return json_reply(Metadata(ModelSpec(request.served.name, "", str(snapshot)), {"signature_def": signatures}))


ROUTES = at_each_version(Route("GET", f"{MODEL}/metadata", Permission.READ, metadata, Metadata))
