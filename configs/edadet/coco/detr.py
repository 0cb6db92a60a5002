# The first stage, and Table 4's first row: a Deformable DETR with a learned embedding for each of the 48 base classes.
_base_ = "../../_base_/edadet.py"
model = dict(
    text_encoder=dict(_delete_=True, type="NoTextEncoder", dim=256),
    learned="classes",
    proposer=dict(loss=dict(extra_thr=None)),
    classifier=dict(_delete_=True, type="ObjectClassifier"),
    background=None,
)
train_dataloader = dict(dataset=_base_.ov_coco_train)
val_dataloader = test_dataloader = dict(dataset=_base_.ov_coco_val)
val_evaluator = test_evaluator = dict(protocol="ov-coco")
train_cfg = dict(max_epochs=50, val_interval=5)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(learned=dict(lr_mult=10))))
