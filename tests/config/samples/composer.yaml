model:
  bert:
    pretrained_model_name: bert-base-uncased
optimizers:
  lamb:
    lr: 6.0e-3
    betas: [0.9, 0.98]
    eps: 1.0e-06
    weight_decay: 0.01
    clamp_value: 5
    adam: false
    debias: true
schedulers:
  - linear_decay_with_warmup:
      t_warmup: 0.1dur
max_duration: 7ep
train_batch_size: 4096
grad_clip_norm: -1.0
