_base_ = "edadet.py"
model = dict(classifier=dict(global_weight=0))
