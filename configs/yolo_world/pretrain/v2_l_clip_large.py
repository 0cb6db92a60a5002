_base_ = "v2_l.py"
model = dict(text_encoder=dict(name="ViT-L-14-336-quickgelu", dim=768))
