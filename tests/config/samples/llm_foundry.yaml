variables:
  max_seq_len: 2048
  peak_lr: 1e-4
  run_name: ${oc.env:RUN_NAME}
max_seq_len: ${variables.max_seq_len}
run_name: ${variables.run_name}

model:
  name: mpt_causal_lm
  max_seq_len: ${variables.max_seq_len}

scheduler:
  name: cosine_with_warmup
  t_warmup: 100ba

optimizer:
  name: decoupled_lionw
  lr: ${variables.peak_lr}
  betas:
  - 0.9
  - 0.95
  weight_decay: 1e-6
  disable_grad: embed
  param_groups:
  - param_str_match: norm
    lr: 2e-4
    weight_decay: 0
  - param_str_match: bias
    weight_decay: 0

algorithms:
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0

max_duration: 4800ba
global_train_batch_size: 256
