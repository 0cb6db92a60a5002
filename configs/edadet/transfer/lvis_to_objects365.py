# Table 2: tested with the model of lvis/edadet.py.
_base_ = "../lvis/edadet.py"
val_dataloader = test_dataloader = dict(dataset=_base_.objects365_val)
val_evaluator = test_evaluator = dict(protocol="coco")
