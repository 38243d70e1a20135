"""OLMo-core's trainer on a tiny Llama, under FSDP2 in bfloat16, with its own loader and checkpoints."""

from olmo_core import data, optim, train
from olmo_core.config import DType
from olmo_core.distributed.parallel import DataParallelType
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.train import callbacks, train_module
from olmo_core.utils import seed_all

LENGTH = 16

train.prepare_training_environment()
seed_all(0)
sizes = {"d_model": 32, "vocab_size": 64, "n_layers": 2, "n_heads": 2, "hidden_size_multiple_of": 16}
module = train_module.TransformerTrainModuleConfig(
    rank_microbatch_size=2 * LENGTH,
    max_sequence_length=LENGTH,
    optim=optim.AdamWConfig(lr=1e-3),
    dp_config=train_module.TransformerDataParallelConfig(
        name=DataParallelType.fsdp, param_dtype=DType.bfloat16, reduce_dtype=DType.float32
    ),
    max_grad_norm=1.0,
    scheduler=optim.CosWithWarmup(warmup=2),
).build(TransformerConfig.llama_like(**sizes).build(init_device="meta"))
tokenizer = data.TokenizerConfig(vocab_size=64, eos_token_id=1, pad_token_id=0)
dataset = data.NumpyFSLDatasetConfig(
    paths=["../nanoGPT/data/tiny/train.bin"], sequence_length=LENGTH, tokenizer=tokenizer, work_dir="olmo/data"
).build()
loader = data.NumpyDataLoaderConfig(global_batch_size=8 * LENGTH, seed=0).build(
    dataset, dp_process_group=module.dp_process_group
)
trainer = train.TrainerConfig(save_folder="olmo/run", max_duration=train.Duration.steps(4), metrics_collect_interval=1)
# An asynchronous save can leave one rank a last metric to reduce and the other none, which hangs the job at its end.
checkpointer = callbacks.CheckpointerCallback(save_interval=2, save_async=False)
trainer.with_callback("checkpointer", checkpointer).build(module, loader).fit()
train.teardown_training_environment()
