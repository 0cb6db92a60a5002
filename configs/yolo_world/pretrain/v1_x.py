_base_ = "v1_l.py"
model = dict(backbone=dict(widen_factor=1.25))
