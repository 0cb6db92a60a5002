# Table 4, row 4.1.3: the mean of the top 12 × 12 bins.
_base_ = "../coco/edadet.py"
model = dict(classifier=dict(clip_weight=0, global_weight=0))
