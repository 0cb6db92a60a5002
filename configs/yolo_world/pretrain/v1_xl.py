_base_ = "v1_l.py"
model = dict(backbone=dict(widen_factor=1.5))
train_dataloader = dict(batch_size=8)
