"""ONNX, for onnxruntime and TensorRT."""
