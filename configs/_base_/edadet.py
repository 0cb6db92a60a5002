# EdaDet with a ResNet-50, and the schedule of its second stage.
_base_ = ["runtime.py", "datasets.py"]
default_scope = "mmdet"
model = dict(
    type="EdaDet",
    input_size=800,
    nms_iou=1.0,
    text_encoder=dict(type="ClipTextEncoder", name="RN50-quickgelu", pretrained="openai", templates="imagenet"),
    clip=dict(type="OpenClipDense", name="RN50-quickgelu", pretrained="openai", positions=False),
    proposer=dict(
        type="DeformableProposer",
        backbone=dict(type="TimmStages", name="resnet50.a1_in1k"),
        loss=dict(extra_thr=0.7),
    ),
    classifier=dict(
        type="DenseClassifier",
        stages=(2, 3, 4, 5),  # the deeper two join the paper's two from the top down
        **dict(clip_weight=0.25, global_weight=0.5, top=144, temperature=0.01),
    ),
    background=dict(below=48),
)
train_dataloader = dict(
    batch_size=2,
    total_batch_size=32,
    num_workers=2,
    vocabulary_size=None,
    synonyms=False,
    augmentation=dict(mosaic=False, scale=0.4, hsv=(0, 0, 0)),
)
train_cfg = dict(max_epochs=3, val_interval=1)
optim_wrapper = dict(
    optimizer=dict(lr=2e-4, weight_decay=1e-4),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.1), sampling_offsets=dict(lr_mult=0.1))),
    max_grad_norm=0.1,
)
param_scheduler = [dict(type="WarmupLinearLR", warmup=0.02, end_factor=0.1, by_epoch=False)]
