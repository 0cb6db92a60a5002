"""Fine-tuning on a user's dataset or on a few example boxes, and its report."""
