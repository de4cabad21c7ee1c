"""TRL's GRPOTrainer with a bug that trains on without an error. Nothing here imports batchpact.

    pip install 'batchpact[torch]' trl
    batchpact run -- python examples/trl_grpo.py

The model is a tiny random GPT-2, so this takes seconds on a CPU and downloads nothing.
"""

import tempfile
from typing import Any

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, PrinterCallback, logging
from trl import GRPOConfig, GRPOTrainer

WORDS = ["<pad>", "<eos>", "the", "a", "cat", "dog", "sat", "ran", "on", "mat"]
PROMPTS = ["the cat", "a dog ran", "the dog sat on", "a", "the cat sat on the", "a mat", "dog", "on a mat"]


class SortsByLength(GRPOTrainer):
    """Puts rows of like length together, to save on padding. It forgets to sort the advantages."""

    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        order = batch["completion_mask"].sum(1).argsort(stable=True)
        for key in ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"):
            batch[key] = batch[key][order]
        return batch


def likes_cats(completions: list[str], **columns: Any) -> list[float]:
    return [text.count("cat") - len(text) / 20 for text in completions]


def tiny_model() -> dict[str, Any]:
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
    sizes = {"vocab_size": len(WORDS), "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2}
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(**sizes, pad_token_id=0, bos_token_id=1, eos_token_id=1))
    return {"model": model, "processing_class": tokenizer}


def build(cls: type[GRPOTrainer], folder: str, parts: Any = None, **options: Any) -> GRPOTrainer:
    """`parts` are further arguments of the trainer, and `options` those of its configuration."""
    batching = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 8}
    quietly = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    on_a_cpu = {"use_cpu": True, "bf16": False}
    args = GRPOConfig(folder, **{"max_steps": 4, **batching, **quietly, **on_a_cpu, **options})
    data = {"reward_funcs": likes_cats, "train_dataset": Dataset.from_dict({"prompt": PROMPTS})}
    trainer = cls(args=args, **{**tiny_model(), **data, **(parts or {})})
    trainer.remove_callback(PrinterCallback)
    return trainer


if __name__ == "__main__":
    logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        print(f"trained for {build(SortsByLength, folder).train().global_step} steps")
