# OV-LVIS with masks. Run detr.py first.
_base_ = "../../_base_/edadet.py"
model = dict(masks=True)
train_dataloader = dict(dataset=dict(**_base_.lvis_train, classes="base"), balance=0.001)
val_dataloader = test_dataloader = dict(dataset=_base_.lvis_val)
val_evaluator = test_evaluator = dict(protocol="lvis")
load_from = "work_dirs/lvis_detr/model.safetensors"
load_fresh, load_dropped = ["classifier.", "mask_head."], ["classifier.", "learned."]
