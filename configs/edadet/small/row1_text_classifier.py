_base_ = "row2_decoupled.py"
model = dict(classifier=dict(own_layers=0))
