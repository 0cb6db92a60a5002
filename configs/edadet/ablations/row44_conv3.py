# Table 4, row 4.4: alignment in conv3_x, with the top-down path and without conv2_x.
_base_ = "../coco/edadet.py"
model = dict(classifier=dict(stages=[3, 4, 5]))
