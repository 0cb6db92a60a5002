# Table 6: for `tools/test.py` with a pre-trained model.
_base_ = "../pretrain/v1_m.py"
val_dataloader = test_dataloader = dict(dataset=_base_.coco_val)
val_evaluator = test_evaluator = dict(protocol="coco")
