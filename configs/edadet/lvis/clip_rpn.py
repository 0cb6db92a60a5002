# Tested with the model of proposals/rpn.py. It has no masks, so its AP is that of boxes.
_base_ = "../coco/clip_rpn.py"
test_dataloader, test_evaluator = dict(dataset=_base_.lvis_val), dict(protocol="lvis")
