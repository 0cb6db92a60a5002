_base_ = "finetune_s.py"
load_from = "yolo-world-v1-l-cc3m"
model = dict(backbone=dict(deepen_factor=1.0, widen_factor=1.0, last_stage_out_channels=512))
train_dataloader = dict(augmentation=dict(scale=0.9, mixup=0.15, copy_paste=0.3))
