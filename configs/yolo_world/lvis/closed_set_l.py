_base_ = "closed_set_m.py"
model = dict(backbone=dict(deepen_factor=1.0, widen_factor=1.0, last_stage_out_channels=512))
train_dataloader = dict(augmentation=dict(mixup=0.15, copy_paste=0.3))
