# Row 4.2 of Table 4 at a small scale, for a CPU: only the classifier is trained, on about a thousand images.
# The backbone and the proposals are the public DETR's, which was trained on the novel classes too.
_base_ = "../../_base_/edadet.py"
model = dict(
    input_size=512,
    resize="stretch",  # that DETR has never seen padding, and misplaces its boxes with it
    objectness_power=3,
    text_encoder=dict(templates="imagenet-7"),
    proposer=dict(_delete_=True, type="PublicDetrProposer"),
    classifier=dict(stride=16, labels=8),
)
trainable, feature_cache = "classifier.", "work_dirs/features"
train_dataloader = dict(
    dataset=dict(**_base_.ov_coco_train, max_images=1215),
    **dict(batch_size=1, total_batch_size=1, num_workers=0, augmentation=dict(scale=0, translate=0, flip=0)),
)
val_dataloader = test_dataloader = dict(dataset=dict(**_base_.coco_val, max_images=500))
val_evaluator = test_evaluator = dict(protocol="ov-coco")
val_cfg = test_cfg = dict(precision="auto")
train_cfg = dict(max_epochs=2, val_interval=2)
optim_wrapper = dict(optimizer=dict(lr=1e-3), paramwise_cfg=dict(_delete_=True))
