# Table 8: only the mask head is trained, on COCO, and scored on LVIS.
_base_ = "../coco/finetune_m.py"
model = dict(masks=True)
load_fresh = ["seg_preds", "proto_pred"]
trainable = ["seg_preds", "proto_pred"]
val_dataloader = test_dataloader = dict(dataset=_base_.lvis_val)
val_evaluator = test_evaluator = dict(protocol="lvis")
train_dataloader = dict(total_batch_size=64)
optim_wrapper = dict(optimizer=dict(weight_decay=0.05))
