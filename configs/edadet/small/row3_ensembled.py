_base_ = "edadet.py"
model = dict(classifier=dict(_delete_=True, type="ObjectClassifier", own_layers=3, labels=8))
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={"classifier.layers": dict(lr_mult=0.1)}))
