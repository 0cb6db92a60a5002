# Table 4: text-guided CSP layers alone.
_base_ = "o365.py"
model = dict(neck=dict(image_pooling=False))
