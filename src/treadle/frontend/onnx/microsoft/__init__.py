"""ONNX Runtime's own operators, which its optimiser, its quantisers and its model builder write."""
