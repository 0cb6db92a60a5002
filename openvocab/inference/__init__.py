"""From pixels to boxes without PyTorch: letterboxing, candidates, NMS and the backends that run exports."""
