_base_ = "trained_backbone.py"
model = dict(classifier=dict(stages=[2, 3]))
