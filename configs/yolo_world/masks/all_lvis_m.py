# Table 8: everything is trained, on LVIS-base.
_base_ = "../lvis/finetune_m.py"
model = dict(masks=True)
load_fresh = ["seg_preds", "proto_pred"]
train_dataloader = dict(total_batch_size=64)
optim_wrapper = dict(optimizer=dict(weight_decay=0.05))
