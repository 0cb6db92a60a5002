# Table 5.
_base_ = "bert_frozen.py"
model = dict(text_encoder=dict(frozen=False))
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={"text_encoder": dict(lr_mult=0.01)}))
