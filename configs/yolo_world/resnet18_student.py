# A frozen ImageNet ResNet-18 under v2-N's neck and head: a start for `openvocab finetune` on a few hundred images.
_base_ = "coco/resnet50_small.py"
model = dict(input_size=384, backbone=dict(name="resnet18.a1_in1k"), neck=dict(widen_factor=0.25))
optim_wrapper = dict(optimizer=dict(lr=0.002))
