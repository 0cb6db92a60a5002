_base_ = "v1_s.py"
model = dict(backbone=dict(deepen_factor=0.67, widen_factor=0.75, last_stage_out_channels=768))
train_dataloader = dict(augmentation=dict(scale=0.9))
