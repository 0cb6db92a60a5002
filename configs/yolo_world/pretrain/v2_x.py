_base_ = "v2_l.py"
model = dict(backbone=dict(widen_factor=1.25))
