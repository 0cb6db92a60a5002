# Table 3.
_base_ = "o365.py"
train_dataloader = dict(dataset=[_base_.objects365, _base_.gqa])
