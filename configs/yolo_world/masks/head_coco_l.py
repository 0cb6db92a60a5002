_base_ = "head_coco_m.py"
load_from = "yolo-world-v1-l-cc3m"
model = dict(backbone=dict(deepen_factor=1.0, widen_factor=1.0, last_stage_out_channels=512))
