# Table 4.
_base_ = "o365_plain_neck.py"
train_dataloader = dict(dataset=[_base_.objects365, _base_.gqa])
