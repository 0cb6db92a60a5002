"""From images to detections. Only the torch engine and the exporter import torch."""
