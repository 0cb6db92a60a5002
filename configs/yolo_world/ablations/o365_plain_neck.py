# Table 4: YOLOv8's own neck. It is also Table 5's frozen CLIP.
_base_ = "o365.py"
model = dict(neck=dict(text_guided=False, image_pooling=False))
