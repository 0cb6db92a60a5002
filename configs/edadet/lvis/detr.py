# The first stage, on LVIS's frequent and common classes.
_base_ = "../coco/detr.py"
train_dataloader = dict(dataset=dict(**_base_.lvis_train, images_with=None), balance=0.001)
val_dataloader = test_dataloader = dict(dataset=dict(**_base_.lvis_val, images_with=None))
val_evaluator = test_evaluator = dict(protocol="lvis")
