# Ours, not the paper's: row 4.2 with dense alignment to CLIP's map, and a larger share for that map in Eq. 4.
_base_ = "edadet.py"
model = dict(nms_iou=0.6, classifier=dict(dense_weight=4, clip_weight=0.6, top=100))
