# Table 8: everything is trained, on LVIS-base.
_base_ = "../lvis/finetune_m.py"
model = dict(masks=True)
load_fresh = ["seg_preds", "proto_pred"]
