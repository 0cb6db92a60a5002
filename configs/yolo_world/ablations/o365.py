# Table 3. The ablations start from v1-L on Objects365.
_base_ = "../pretrain/v1_l.py"
train_dataloader = dict(dataset=[_base_.objects365])
