# Table 4, row 4.1.2: the mean of the top 7 × 7 bins.
_base_ = "../coco/edadet.py"
model = dict(classifier=dict(clip_weight=0, global_weight=0, top=49))
