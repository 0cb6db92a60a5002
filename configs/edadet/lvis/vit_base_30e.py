_base_ = "vit_base.py"
train_cfg = dict(max_epochs=30, val_interval=5)
