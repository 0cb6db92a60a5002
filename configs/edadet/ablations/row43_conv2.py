# Table 4, row 4.3: alignment in conv2_x, with the top-down path and without conv3_x.
_base_ = "../coco/edadet.py"
model = dict(classifier=dict(stages=[2, 4, 5]))
