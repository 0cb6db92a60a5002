"""YOLO-World (Cheng et al., CVPR 2024) on MMYOLO's YOLOv8."""
