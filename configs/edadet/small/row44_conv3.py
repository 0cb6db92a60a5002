_base_ = "edadet.py"
model = dict(classifier=dict(stages=[3, 4, 5]))
