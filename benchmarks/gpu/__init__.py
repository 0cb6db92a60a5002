"""Checks and timings for a GPU, offline and on generated data: `python -m benchmarks.gpu PART`."""

# Each part's function in this package. A check fails if its claim is false; a timing only prints its verdict.
CHECKS = {
    "yolo-world-nccl": "learning:yolo_world_on_one_rank",
    "yolo-world-gloo": "learning:yolo_world_on_two_ranks",
    "yolo-world-graphs": "learning:yolo_world_with_cuda_graphs",
    "edadet-nccl": "learning:edadet_on_one_rank",
    "edadet-gloo": "learning:edadet_on_two_ranks",
    "commands": "commands:check_commands",
    "losses": "agreement:check_losses",
    "detections": "agreement:check_detections",
    "compile": "agreement:check_compile",
    "syncs": "synchronisation:check_synchronisation",
}
TIMINGS = {
    "train-s": "training_speed:time_v2_s",
    "train-l": "training_speed:time_v2_l",
    "train-edadet": "training_speed:time_edadet",
    "predict": "prediction_speed:time_prediction",
}
