# Tested with the model of proposals/rpn.py. It has no masks, so its AP is that of boxes.
_base_ = "../coco/clip_rpn.py"
test_dataloader, test_evaluator = dict(dataset=dict(**_base_.lvis_val, images_with=None)), dict(protocol="lvis")
