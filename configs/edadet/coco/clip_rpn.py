# CLIP on the crops of the RPN's proposals. It is only tested, with the RPN's model file.
_base_ = "../../_base_/edadet.py"
model = dict(
    nms_iou=0.5,
    proposer=dict(_delete_=True, type="AnchorProposer", backbone=_base_.model.proposer.backbone),
    classifier=dict(_delete_=True, type="CropClassifier"),
)
test_dataloader, test_evaluator = dict(dataset=_base_.ov_coco_val), dict(protocol="ov-coco")
