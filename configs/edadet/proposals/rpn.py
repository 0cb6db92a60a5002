# Table 5: Mask R-CNN's RPN, trained alone on LVIS's base classes.
_base_ = "../coco/rpn.py"
train_dataloader = dict(dataset=dict(**_base_.lvis_train, images_with=None))
val_dataloader = test_dataloader = dict(dataset=dict(_delete_=True, **_base_.lvis_val))
test_evaluator = dict(results_file=None, model_boxes=None)
