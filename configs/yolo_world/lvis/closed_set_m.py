# Table 7's YOLOv8: no text, a learned classifier for each class of all LVIS, and class-balanced sampling.
_base_ = "../coco/finetune_m.py"
load_from = None
model = dict(
    text_encoder=dict(_delete_=True, type="NoTextEncoder"),
    learned="classes",
    neck=dict(text_guided=False, image_pooling=False),
    bbox_head=dict(normalisation=None),
)
train_dataloader = dict(
    dataset=[dict(_base_.lvis_train, federated=False)], vocabulary_size=None, synonyms=False, balance=0.001
)
optim_wrapper = dict(optimizer=dict(lr=0.002))
val_dataloader = test_dataloader = dict(dataset=_base_.lvis_val)
val_evaluator = test_evaluator = dict(protocol="lvis")
