# Pre-training on Objects365 and GoldG, scored zero-shot on LVIS minival.
_base_ = "../../_base_/yolo_world.py"
train_dataloader = dict(dataset=[_base_.objects365, _base_.gqa, _base_.flickr])
val_dataloader = test_dataloader = dict(num_workers=4, dataset=_base_.lvis_minival)
val_evaluator = test_evaluator = dict(protocol="lvis-fixed")
