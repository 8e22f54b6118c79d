---
job: extension
config:
  name: "harbour_style_v2"
  process:
    - type: sd_trainer
      training_folder: output
      device: cuda:0
      network:
        type: lora
        linear: 16
        linear_alpha: 16
      datasets:
        - folder_path: "${DATA_ROOT}/harbour"
          resolution: [512, 1024]
      train:
        batch_size: 2
        steps: 2500
        gradient_accumulation_steps: 4
        train_unet: true
        noise_scheduler: flowmatch
        optimizer: adamw8bit  # or prodigy
        lr: 2e-4
        optimizer_params:
          weight_decay: 1e-4
          betas: [0.9, 0.99]
        dtype: bf16
      model:
        name_or_path: models/base
      sample:
        sample_every: 250
        prompts:
          - "a harbour at dawn, [trigger]"
meta:
  name: "[name]"
  version: "1.0"
