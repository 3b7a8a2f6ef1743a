"""The ONNX importer. `importer.from_onnx` is its entry; importing anything else here imports `onnx`."""
