# Everything is trained, on COCO.
_base_ = "head_coco_l.py"
trainable = None
