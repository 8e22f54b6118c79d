name: mpt-small
image: mosaicml/llm-foundry:latest
compute:
  gpus: 8
command: |
  cd llm-foundry/scripts
  composer train/train.py /mnt/config/parameters.yaml \
    optimizer.weight_decay=2e-5
parameters:
  peak_lr: 6e-4
  optimizer:
    name: decoupled_adamw
    lr: ${peak_lr}
    eps: 1.0e-07
    weight_decay: 0.0
  scheduler:
    name: linear_decay_with_warmup
    t_warmup: 0.06dur
  max_duration: 2ep
