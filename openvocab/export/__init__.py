"""Tracing a folded detector, and writing it as ONNX or OpenVINO files."""
