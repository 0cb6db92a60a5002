# Table 4, row 4.1.4: with CLIP's map, and no global alignment.
_base_ = "../coco/edadet.py"
model = dict(classifier=dict(global_weight=0))
