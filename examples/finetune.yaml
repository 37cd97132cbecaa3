model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/finetune
deepspeed: examples/zero3.json
unified_checkpoint: true
unified_checkpoint_config:
  gather_optimizer: true
per_device_train_batch_size: 6
max_steps: 8
learning_rate: 1.0e-4
optim: adamw_torch
logging_steps: 1
save_steps: 100
save_total_limit: 2
disable_tqdm: true
