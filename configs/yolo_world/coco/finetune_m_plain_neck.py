# Table 6: fine-tuned without RepVL-PAN.
_base_ = "finetune_m.py"
model = dict(neck=dict(text_guided=False, image_pooling=False))
load_dropped = ["attn_block", "text_enhancer"]
