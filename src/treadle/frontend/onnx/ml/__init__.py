"""Converters of the domain `ai.onnx.ml`: classical models, and what prepares their features."""
