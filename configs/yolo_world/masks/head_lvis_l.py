# Table 8: only the mask head is trained, on LVIS-base.
_base_ = "head_coco_l.py"
train_dataloader = dict(dataset=[dict(_base_.lvis_train, classes="base", federated=False)])
