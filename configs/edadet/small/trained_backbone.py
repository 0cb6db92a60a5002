# Row 4.2 with the backbone trained too, as in the paper. Smaller images and one epoch keep it short.
_base_ = "edadet.py"
model, train_cfg = dict(input_size=384), dict(max_epochs=1)
trainable = ["classifier.", "proposer.backbone."]
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.02))))
