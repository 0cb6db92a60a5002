# A second stage of pre-training, at 1280 pixels. The schedule is ours: the paper has none.
_base_ = "v2_s.py"
load_from = "yolo-world-v2-s"
model = dict(input_size=1280)
train_dataloader = dict(batch_size=4, total_batch_size=128)
train_cfg = dict(max_epochs=20, val_interval=5)
optim_wrapper = dict(optimizer=dict(lr=0.0002, weight_decay=0.05))
