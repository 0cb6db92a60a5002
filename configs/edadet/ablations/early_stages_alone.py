# Row 4.2 as the paper's text reads literally: conv2_x and conv3_x, without the deeper stages.
_base_ = "../coco/edadet.py"
model = dict(classifier=dict(stages=[2, 3]))
