_base_ = "v1_l_cc3m.py"
model = dict(backbone=dict(widen_factor=1.25))
