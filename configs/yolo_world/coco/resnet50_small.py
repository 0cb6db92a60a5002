# A frozen ImageNet ResNet-50 under v2-S's neck and head: for about a thousand images and half an hour on a CPU.
_base_ = "../../_base_/yolo_world.py"
model = dict(
    input_size=320,
    backbone=dict(_delete_=True, type="TimmBackbone", name="resnet50.a1_in1k", frozen=True),
    neck=dict(deepen_factor=0.33, widen_factor=0.5),
    # With so few steps, rare classes are what is learned last. These two, and `balance`, favour them.
    learned="classes",
    loss=dict(cls_weight=1.5),
)
train_dataloader = dict(
    dataset=dict(**_base_.coco_train, max_images=1215),
    batch_size=8,
    total_batch_size=8,
    num_workers=0,
    balance=0.03,
    augmentation=dict(scale=0.4, hsv=(0.015, 0.4, 0.3), mosaic_off_epochs=1),
)
val_dataloader = test_dataloader = dict(batch_size=8, dataset=dict(**_base_.coco_val, max_images=500))
val_evaluator = test_evaluator = dict(protocol="coco")
train_cfg = dict(max_epochs=8, val_interval=8)
optim_wrapper = dict(optimizer=dict(lr=0.0015, weight_decay=0.05))
custom_hooks = []  # the run is too short for a moving average
