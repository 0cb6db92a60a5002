# Table 2: trained on COCO's 80 classes, and scored on LVIS's 1,203.
_base_ = "../coco/edadet.py"
train_dataloader = dict(dataset=dict(classes=None, images_with=None, model_boxes=[]))
val_dataloader = test_dataloader = dict(dataset=dict(**_base_.lvis_val, images_with=None))
val_evaluator = test_evaluator = dict(protocol="lvis")
