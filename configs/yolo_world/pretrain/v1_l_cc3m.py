# With CC3M-Lite, whose model-labelled boxes add no box loss.
_base_ = "v1_l.py"
train_dataloader = dict(dataset=[_base_.objects365, _base_.gqa, _base_.flickr, _base_.cc3m_lite])
