# Table 3, in one stage. The paper names neither the ViT's weights nor its CLIP; these are our choices.
_base_ = "edadet.py"
model = dict(
    proposer=dict(backbone=dict(name="vit_base_patch16_clip_quickgelu_224.openai", layers=(2, 5, 8, 11))),
    text_encoder=dict(name="ViT-B-16-quickgelu"),
    clip=dict(name="ViT-B-16-quickgelu"),
)
train_dataloader, train_cfg = dict(batch_size=1), dict(max_epochs=10)
load_from = None
