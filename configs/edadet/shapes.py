# A small EdaDet, trained whole on the quickstart's shapes.
_base_ = "../_base_/edadet.py"
model = dict(
    input_size=128,
    text_encoder=dict(templates=["{}"]),
    proposer=dict(
        backbone=dict(name="resnet18.a1_in1k"),
        **dict(queries=20, width=64, hidden=256, encoder_layers=1, decoder_layers=2, dropout=0.0),
    ),
    classifier=dict(hidden=128),
    background=dict(below=24),
)
train_dataloader = dict(
    dataset=dict(annotations="data/shapes/train.json"),
    **dict(batch_size=8, total_batch_size=8, num_workers=0, augmentation=dict(scale=0.2)),
)
val_dataloader = test_dataloader = dict(batch_size=16, dataset=dict(annotations="data/shapes/val.json"))
val_evaluator = test_evaluator = dict(protocol="coco")
train_cfg = dict(max_epochs=4, val_interval=4)
optim_wrapper = dict(optimizer=dict(lr=1e-3), paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.2))))
