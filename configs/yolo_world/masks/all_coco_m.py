# Everything is trained, on COCO.
_base_ = "head_coco_m.py"
trainable = None
