# Ours, not the paper's: EdaDet with dense alignment to CLIP's map. Its values were tuned only at a small scale.
_base_ = "edadet.py"
model = dict(nms_iou=0.6, classifier=dict(dense_weight=4, clip_weight=0.6, top=100, labels=8))
