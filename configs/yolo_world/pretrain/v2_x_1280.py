_base_ = "v2_s_1280.py"
load_from = "yolo-world-v2-x"
model = dict(backbone=dict(deepen_factor=1.0, widen_factor=1.25, last_stage_out_channels=512))
train_dataloader = dict(
    dataset=[_base_.objects365, _base_.gqa, _base_.flickr, _base_.cc3m_lite], augmentation=dict(scale=0.9)
)
