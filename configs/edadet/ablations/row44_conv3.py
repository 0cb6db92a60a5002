# Table 4, row 4.4: alignment in conv3_x alone.
_base_ = "../coco/edadet.py"
model = dict(classifier=dict(stages=[3]))
