# Table 7: trained on the common and frequent classes, and scored on all.
_base_ = "../coco/finetune_m.py"
train_dataloader = dict(dataset=[dict(_base_.lvis_train, classes="base", federated=False)])
model = dict(text_encoder=dict(frozen=False))
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={"text_encoder": dict(lr_mult=0.01)}))
val_dataloader = test_dataloader = dict(dataset=_base_.lvis_val)
val_evaluator = test_evaluator = dict(protocol="lvis")
