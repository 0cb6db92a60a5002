# An RPN on the 48 base classes. Testing it writes the boxes that edadet.py adds to the training images.
_base_ = "../../_base_/edadet.py"
model = dict(
    nms_iou=0.7,
    text_encoder=dict(_delete_=True, type="NoTextEncoder"),
    proposer=dict(_delete_=True, type="AnchorProposer", backbone=_base_.model.proposer.backbone),
    classifier=None,
    background=None,
)
train_dataloader = dict(dataset=_base_.ov_coco_train)
val_dataloader, val_evaluator = dict(dataset=_base_.ov_coco_val), dict(protocol="proposals")
test_dataloader = dict(dataset=train_dataloader["dataset"])
test_evaluator = dict(
    protocol="proposals", results_file="work_dirs/coco_rpn/boxes.json", model_boxes=dict(score_thr=0.98)
)
train_cfg, optim_wrapper = dict(max_epochs=12), dict(max_grad_norm=10)
