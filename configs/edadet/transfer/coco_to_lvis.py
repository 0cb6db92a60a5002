# Table 2: trained on COCO's 80 classes, and scored on LVIS's 1,203.
_base_ = "../coco/edadet.py"
train_dataloader = dict(dataset=dict(classes=None, model_boxes=[]))
val_dataloader = test_dataloader = dict(dataset=_base_.lvis_val)
val_evaluator = test_evaluator = dict(protocol="lvis")
