"""The baseline: TorchRec's int8 DLRM as an MLServer runtime. It runs in MLServer's own environment."""

from typing import Any

import numpy as np
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

from cpu_tbe.bench.dlrm import SHAPES, random_state, torchrec_contenders
from cpu_tbe.bench.timing import race

_SHAPE = SHAPES["small"]


def _offsets(bags: int) -> Any:
    return np.arange(bags + 1, dtype=np.int32)


class TorchRecDlrm(MLModel):  # type: ignore[misc]
    async def load(self) -> bool:
        """Keeps the faster of eager and TorchScript."""
        contenders, bags = torchrec_contenders(_SHAPE, random_state(_SHAPE), threads=1), 32 * _SHAPE.sparse
        sample = np.ones((32, _SHAPE.dense), np.float32), np.zeros(bags, np.int32), _offsets(bags)
        timings = race(contenders, lambda: sample, seconds=0.3)
        self._scorer = contenders[min(timings, key=lambda name: timings[name].p50)]
        return True

    async def predict(self, payload: Any) -> Any:
        tensors = {tensor.name: NumpyCodec.decode_input(tensor) for tensor in payload.inputs}
        if "id_list_features__values" in tensors:
            ids, offsets = tensors["id_list_features__values"], _offsets(len(tensors["id_list_features__lengths"]))
            np.cumsum(tensors["id_list_features__lengths"], out=offsets[1:])
        else:
            ids = np.concatenate([tensors[feature] for feature in _SHAPE.tables])
            offsets = _offsets(len(ids))
        scores = self._scorer.call(*self._scorer.convert(tensors["dense"], ids, offsets)).numpy()
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("score", scores)])
