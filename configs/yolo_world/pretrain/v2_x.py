_base_ = "v2_l_cc3m.py"
model = dict(backbone=dict(widen_factor=1.25))
