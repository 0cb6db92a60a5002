_base_ = "edadet.py"
model = dict(classifier=dict(clip_weight=0, global_weight=0))
