"""A parsed request for outputs or embeddings."""

from dataclasses import dataclass, field

from cpu_tbe.inputs.batch import Batch
from cpu_tbe.model.model import Model, Result

BYTES_PER_JSON_FLOAT = 24  # at most, with its comma


@dataclass(slots=True)
class Query:
    """The arguments of `Model.run`, and the size of the reply. Offsets have been checked; ids have not."""

    model: Model
    batch: Batch
    outputs: tuple[str, ...] = ()
    embeddings: bool = False
    json_floats: int = 0  # that the reply will hold as text
    binary_floats: int = 0  # and as bytes, where a value of 64 bits counts twice
    nanoseconds: float = field(init=False)  # that running it will take, roughly; infinite if it must compile first

    def __post_init__(self) -> None:
        self.estimate()  # in the thread that parses, as it takes a while for a large batch of sequences

    def estimate(self) -> None:
        self.nanoseconds = self.model.nanoseconds(self.batch, self.outputs)

    @property
    def waits(self) -> bool:
        """Whether it may block, however little work it is."""
        return self.model.tbe.plan.waits

    def prepare(self) -> None:
        """Compile all that it needs, and work out its cost afresh."""
        self.model.prepare(self.batch, self.outputs)
        self.estimate()

    def run(self, merged: Batch | None = None) -> Result:
        """For its batch, or for a `merged` one that includes it."""
        return self.model.run(merged or self.batch, self.outputs, self.embeddings)
