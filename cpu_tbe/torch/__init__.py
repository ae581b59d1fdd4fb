"""For PyTorch users: converting and publishing a live module, and stand-ins for FBGEMM's and TorchRec's modules."""

from cpu_tbe.torch.conversion import convert
from cpu_tbe.torch.modules import EmbeddingBagCollection, EmbeddingCollection, TableBatchedEmbeddings
from cpu_tbe.torch.publisher import Published, Publisher, RolledBack
from cpu_tbe.torch.sources import to_tbe

__all__ = [
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "Published",
    "Publisher",
    "RolledBack",
    "TableBatchedEmbeddings",
    "convert",
    "to_tbe",
]
