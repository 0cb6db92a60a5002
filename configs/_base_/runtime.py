default_hooks = dict(
    logger=dict(type="LoggerHook", interval=50),
    checkpoint=dict(type="CheckpointHook", interval=1, max_keep_ckpts=3),
    sampler_seed=None,
)
custom_hooks = []
log_processor = dict(window_size=50, mean_pattern=r".*(loss|time|grad_norm|images/s|data_wait).*")
visualizer = dict(type="mmengine.Visualizer", vis_backends=[dict(type="LocalVisBackend")])
env_cfg = dict(cudnn_benchmark=True, dist_cfg=dict(timeout=1800))
randomness = dict(seed=0)

train_cfg = dict(type="TrainLoop")
val_cfg = dict(type="EvaluationLoop", stage="val")
test_cfg = dict(type="EvaluationLoop", stage="test")
optim_wrapper = dict(
    type="MixedPrecisionOptimWrapper",
    constructor="GroupedOptimWrapperConstructor",
    optimizer=dict(type="AdamW", fused=True),
)
