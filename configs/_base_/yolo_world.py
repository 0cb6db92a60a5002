# YOLO-World v2-S with the pre-training schedule.
_base_ = ["runtime.py", "datasets.py"]
default_scope = "mmyolo"
model = dict(
    type="YOLOWorld",
    input_size=640,
    text_encoder=dict(type="ClipTextEncoder", name="ViT-B-32-quickgelu", pretrained="openai", frozen=True),
    backbone=dict(type="YOLOv8CSPDarknet", deepen_factor=0.33, widen_factor=0.5, last_stage_out_channels=1024),
    neck=dict(type="RepVLPAN", text_guided=True, image_pooling=False),
    bbox_head=dict(type="YOLOWorldHead", normalisation="batch"),
    loss=dict(mask_blank=True),
)
sync_bn = True
train_dataloader = dict(
    batch_size=16,
    total_batch_size=512,
    num_workers=4,
    vocabulary_size=80,
    min_negative_count=100,
    augmentation=dict(scale=0.5, mosaic_off_epochs=2),
)
train_cfg = dict(max_epochs=100, val_interval=10)
# The authors' config says 0.025, which their optimizer builder multiplies by the total batch / 64.
optim_wrapper = dict(optimizer=dict(lr=0.002, weight_decay=0.2), max_grad_norm=10)
param_scheduler = [dict(type="WarmupLinearLR", warmup=0.03, end_factor=0.01, by_epoch=False)]
custom_hooks = [dict(type="EMAHook", ema_type="FusedExpMomentumEMA", momentum=0.0001, strict_load=True, priority=49)]
