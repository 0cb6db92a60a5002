_base_ = "v2_m.py"
model = dict(backbone=dict(deepen_factor=1.0, widen_factor=1.0, last_stage_out_channels=512))
