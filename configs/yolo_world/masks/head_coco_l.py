_base_ = "head_coco_m.py"
load_from = "yolo-world-v1-l-cc3m"
model = dict(backbone=dict(deepen_factor=1.0, widen_factor=1.0, last_stage_out_channels=512))
train_dataloader = dict(total_batch_size=128, augmentation=dict(mixup=0.15, copy_paste=0.3))
optim_wrapper = dict(optimizer=dict(weight_decay=0.1))
