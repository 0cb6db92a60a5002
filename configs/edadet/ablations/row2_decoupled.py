# Table 4, row 2: the classifier has decoder layers of its own, and confident proposals are extra boxes.
_base_ = "row3_ensembled.py"
model = dict(text_encoder=dict(templates=["a photo of a {}."]))
