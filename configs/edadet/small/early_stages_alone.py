_base_ = "edadet.py"
model = dict(classifier=dict(stages=[2, 3]))
