# Table 5: the deeply decoupled proposals.
_base_ = "coupled.py"
model = dict(proposer=dict(loss=dict(extra_thr=0.7)), classifier=dict(own_layers=3))
