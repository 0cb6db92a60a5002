_base_ = "v1_s.py"
model = dict(backbone=dict(widen_factor=0.25))
