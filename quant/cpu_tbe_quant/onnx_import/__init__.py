"""Importing a whole model from ONNX. `importer.py` has the steps in order."""

from cpu_tbe.errors import ConfigError

try:
    import onnx  # noqa: F401
except ImportError:
    raise ConfigError("reading an ONNX model needs the onnx extra: pip install 'cpu-tbe[onnx]'") from None
