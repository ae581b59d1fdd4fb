"""For PyTorch users: a snapshot or a TBE from a live module, and modules that stand in for FBGEMM's and TorchRec's."""

from cpu_tbe.torch.conversion import convert
from cpu_tbe.torch.modules import EmbeddingBagCollection, EmbeddingCollection, TableBatchedEmbeddings
from cpu_tbe.torch.sources import to_tbe

__all__ = ["EmbeddingBagCollection", "EmbeddingCollection", "TableBatchedEmbeddings", "convert", "to_tbe"]
