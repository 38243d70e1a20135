compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  gradient_accumulation_steps: 1
  gradient_clipping: 1.0
  zero_stage: 2
mixed_precision: bf16
num_machines: 1
num_processes: 2
