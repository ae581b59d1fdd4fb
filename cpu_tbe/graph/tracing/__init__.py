"""From ONNX's operators, which see a whole batch, to the values of one row."""
