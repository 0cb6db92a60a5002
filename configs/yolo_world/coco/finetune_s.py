# Table 6: fine-tuned with RepVL-PAN.
_base_ = "zero_shot_s.py"
load_from = "yolo-world-v1-s"
train_dataloader = dict(
    dataset=[_base_.coco_train], total_batch_size=128, augmentation=dict(mosaic_off_epochs=10, refit_boxes=True)
)
train_cfg = dict(max_epochs=80, val_interval=5)
optim_wrapper = dict(optimizer=dict(lr=0.0002, weight_decay=0.1))
