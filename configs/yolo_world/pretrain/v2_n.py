_base_ = "v2_s.py"
model = dict(backbone=dict(widen_factor=0.25))
