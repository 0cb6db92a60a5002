# Table 4, row 4.1.1: dense alignment, with the mean of all bins.
_base_ = "../coco/edadet.py"
model = dict(classifier=dict(clip_weight=0, global_weight=0, top=196))
