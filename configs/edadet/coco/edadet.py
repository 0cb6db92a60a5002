# OV-COCO in the strict setting, which is row 4.2 of Table 4. Run detr.py and rpn.py first.
_base_ = "../../_base_/edadet.py"
rpn_boxes = dict(results="work_dirs/coco_rpn/boxes.json", score_thr=0.98)
train_dataloader = dict(dataset=dict(**_base_.ov_coco_train, model_boxes=[rpn_boxes]))
val_dataloader = test_dataloader = dict(dataset=_base_.ov_coco_val)
val_evaluator = test_evaluator = dict(protocol="ov-coco")
load_from = "work_dirs/coco_detr/model.safetensors"
load_fresh, load_dropped = ["classifier."], ["classifier.", "learned."]
