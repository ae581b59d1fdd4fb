"""The inputs of an `EmbeddingBag` that takes all the batch's ids in one list. They become a list for each row."""

from collections.abc import Sequence

from cpu_tbe.errors import shown
from cpu_tbe_quant.errors import CheckpointError
from cpu_tbe_quant.onnx_import.bags import Bag
from cpu_tbe_quant.onnx_import.embedding_bags import EmbeddingBag
from cpu_tbe_quant.onnx_import.signature import Signature, SourceInput, read_signature
from cpu_tbe_quant.onnx_import.source import Source, attribute, needed, reads

_USUAL_LENGTH = 7


def _refusal(name: str, why: str) -> CheckpointError:
    return CheckpointError(
        f"input {shown(name)} belongs to an EmbeddingBag with offsets, but {why}; export the model with those ids as "
        "[batch, length], filled up with the bag's padding_idx"
    )


def bags_with_offsets(source: Source, loops: Sequence[EmbeddingBag]) -> tuple[list[Bag], Signature]:
    """They decide the model's signature."""
    plain, bags, inputs, ends = read_signature(source), [], dict[str, SourceInput](), dict[str, bool]()
    widened = {x.output[0]: x.input[0] for x in source.nodes if x.op_type == "Cast" and attribute(x, "to") == 7}
    for loop in loops:
        ids, offsets = (widened.get(name, name) for name in (loop.ids, loop.offsets))
        if loop.is_fixed or offsets not in plain.inputs:
            continue
        shape = source.tensors[loop.table].shape[1:] if source.is_float(loop.table) else ()
        bag = Bag(loop.value, loop.table, ids, loop.weights, loop.mode, loop.padding, shape, any_length=True)
        if not shape or not plain.inputs.keys() >= {*bag.inputs} or source.dtype(loop.table).itemsize > 4:
            raise _refusal(offsets, "the model computes that bag's ids, weights or rows, or has them as float64")
        inputs |= {x: SourceInput(plain.inputs[x].dtype, (f"bags of {offsets}",), offsets=offsets) for x in bag.inputs}
        inputs[offsets], ends[offsets] = SourceInput(plain.inputs[offsets].dtype, ()), loop.include_last_offset
        bags.append(bag)
    others = needed(source.nodes, source.outputs.values(), [bag.value for bag in bags])
    read = {name for node in others for name in reads(node) if node.op_type != "Shape" or name not in ends}
    for name in inputs.keys() & {*read, *source.outputs.values()}:
        raise _refusal(name, "is used in some other way too")
    rest = read_signature(source, without=inputs)
    fixed = [x.type.tensor_type.shape.dim[0].dim_value - ends[x.name] for x in source.inputs if x.name in ends]
    batch = rest.batch if rest.inputs else next((size for size in fixed if size > 0), None)
    lengths = {f"bags of {offsets}": _USUAL_LENGTH for offsets in ends}
    return bags, Signature({name: inputs.get(name) or rest.inputs[name] for name in plain.inputs}, batch, ends, lengths)
