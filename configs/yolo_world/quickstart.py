# v2-N on 24 of the 30 pairs of a colour and a shape that `python -m openvocab.data.shapes data/shapes` draws.
_base_ = "../_base_/yolo_world.py"
model = dict(input_size=128, backbone=dict(widen_factor=0.25))
train_dataloader = dict(
    dataset=dict(annotations="data/shapes/train.json"),
    total_batch_size=16,
    num_workers=0,
    augmentation=dict(scale=0.25, hsv=(0, 0, 0)),  # the colour is half of the name
)
val_dataloader = test_dataloader = dict(batch_size=16, dataset=dict(annotations="data/shapes/val.json"))
val_evaluator = test_evaluator = dict(protocol="coco")
train_cfg = dict(max_epochs=6, val_interval=6)
optim_wrapper = dict(optimizer=dict(weight_decay=0.05))
