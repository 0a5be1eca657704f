"""A decision model as ONNX in int8, for onnxruntime on a CPU."""

__all__: list[str] = []
