_base_ = "v2_l_cc3m.py"
model = dict(backbone=dict(widen_factor=1.5))
train_dataloader = dict(batch_size=8)
