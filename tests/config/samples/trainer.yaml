model_name_or_path: distilbert/distilgpt2
output_dir: runs/sft
optim: ademamix_8bit
optim_args: "beta3=0.999, alpha=3"
learning_rate: 2e-5
adam_beta2: 0.95
adam_epsilon: 1e-7
weight_decay: 0.05
lr_scheduler_type: cosine
warmup_ratio: 0.03
num_train_epochs: 3
per_device_train_batch_size: 8
gradient_accumulation_steps: 2
report_to: none
