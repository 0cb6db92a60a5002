_base_ = "row3_ensembled.py"
model = dict(text_encoder=dict(templates=["a photo of a {}."]))
