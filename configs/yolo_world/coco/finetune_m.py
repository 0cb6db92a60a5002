_base_ = "finetune_s.py"
load_from = "yolo-world-v1-m"
model = dict(backbone=dict(deepen_factor=0.67, widen_factor=0.75, last_stage_out_channels=768))
train_dataloader = dict(augmentation=dict(scale=0.9, mixup=0.1, copy_paste=0.1))
