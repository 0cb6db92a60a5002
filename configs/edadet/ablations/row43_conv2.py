# Table 4, row 4.3: alignment in conv2_x alone.
_base_ = "../coco/edadet.py"
model = dict(classifier=dict(stages=[2]))
