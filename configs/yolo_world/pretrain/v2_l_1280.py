_base_ = "v2_s_1280.py"
load_from = "yolo-world-v2-l"
model = dict(backbone=dict(deepen_factor=1.0, widen_factor=1.0, last_stage_out_channels=512))
train_dataloader = dict(augmentation=dict(scale=0.9))
