"""TRL's trainers on a tiny Llama: SFT with LoRA under FSDP2, DPO, and GRPO. `--fault` plants a parallel one."""

import argparse
import copy
import random

from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("method", choices=["sft", "dpo", "grpo"])
parser.add_argument("--float32", action="store_true")
parser.add_argument("--fault", action="store_true")
options = parser.parse_args()

set_seed(0)
words = list("abcdefghijklm")
vocabulary = {word: at for at, word in enumerate(["<pad>", "<eos>", "<unk>", *words])}
backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>")
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
model = LlamaForCausalLM(
    LlamaConfig(vocab_size=len(vocabulary), pad_token_id=0, eos_token_id=1, bos_token_id=None, **sizes)
)
lora = LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
settings = {
    "output_dir": "trl",
    "max_steps": 3,
    "learning_rate": 1e-2,
    "bf16": not options.float32,
    "report_to": "none",
}
settings |= {"logging_steps": 1, "per_device_train_batch_size": 4}


def texts(*columns):
    def text():
        return "".join(f" {word}" for word in random.choices(words, k=random.randint(2, 9)))

    return Dataset.from_list([{column: text() for column in columns} for _ in range(64)])


def sft():
    """The fault: each rank takes the mean over its own tokens."""
    from trl import SFTConfig, SFTTrainer

    arguments = SFTConfig(
        fsdp=True, fsdp_config={"version": 2}, average_tokens_across_devices=not options.fault, **settings
    )
    data = texts("prompt", "completion")
    return SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer, peft_config=lora)


def dpo():
    """The fault: the loss calls the bare model, so DDP never reduces its gradients."""
    from trl import DPOConfig, DPOTrainer

    class PastTheWrapper(DPOTrainer):
        def compute_loss(self, model, *args, **kwargs):
            return super().compute_loss(self.model, *args, **kwargs)

    kind, data = PastTheWrapper if options.fault else DPOTrainer, texts("prompt", "chosen", "rejected")
    return kind(model, copy.deepcopy(model), DPOConfig(**settings), train_dataset=data, processing_class=tokenizer)


def grpo():
    """The fault: rewards are gathered in another order of ranks, so each rank learns from its neighbour's."""
    from trl import GRPOConfig, GRPOTrainer

    class OtherOrder(GRPOTrainer):
        def _calculate_rewards(self, inputs, *args):
            return super()._calculate_rewards(inputs, *args).roll(len(inputs), 0)

    def vowels(completions, **_):
        return [sum(map(text.count, "aei")) - len(text) / 20 for text in completions]

    arguments = GRPOConfig(num_generations=4, max_completion_length=24, beta=0.04, **settings)
    kind = OtherOrder if options.fault else GRPOTrainer
    return kind(model, vowels, arguments, train_dataset=texts("prompt"), processing_class=tokenizer, peft_config=lora)


trainer = {"sft": sft, "dpo": dpo, "grpo": grpo}[options.method]()
assert trainer.args.device.type == "cuda"
trainer.train()
