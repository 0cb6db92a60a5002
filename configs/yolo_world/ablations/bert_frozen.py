# Table 5.
_base_ = "o365_plain_neck.py"
model = dict(text_encoder=dict(_delete_=True, type="BertTextEncoder", frozen=True))
