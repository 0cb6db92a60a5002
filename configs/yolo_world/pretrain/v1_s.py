# The paper's model: image-pooling attention, and an L2 norm in the head.
_base_ = "v2_s.py"
model = dict(neck=dict(image_pooling=True), bbox_head=dict(normalisation="l2"), loss=dict(mask_blank=False))
