# CLIP's map without training, on the same proposals. It is only tested, with `edadet-zero` as the model.
_base_ = "edadet.py"
model, train_dataloader = dict(classifier=dict(clip_weight=1)), dict(_delete_=True)
