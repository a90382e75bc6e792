"""Fine-tuning a Hugging Face language model with LoRA, on text files that are read as a stream."""

import math
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

from datasets import IterableDataset, load_dataset
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, BatchEncoding

import treadle


@dataclass
class Output:
    loss: Tensor
    loss_weight: Tensor
    """The number of predicted tokens, so that each counts the same in an update and in a mean."""


class LanguageModel(treadle.Module):
    """A causal language model, of which only a LoRA adapter trains.

    Args:
        name: Its name on the Hugging Face Hub, or a folder.
        rank: The rank of the adapter's matrices.
    """

    def __init__(self, name: str, rank: int = 8) -> None:
        super().__init__()
        self.save_hyperparameters()
        pretrained = AutoModelForCausalLM.from_pretrained(name)  # It arrives in evaluation mode.
        lora = LoraConfig(
            task_type="CAUSAL_LM",
            r=rank,
            lora_alpha=2 * rank,
            lora_dropout=0.05,
            fan_in_fan_out=pretrained.config.model_type == "gpt2",  # Its weights are stored transposed.
        )
        self.network = get_peft_model(pretrained, lora).train()

    def score(self, batch: BatchEncoding) -> Output:
        mask = batch["attention_mask"]
        labels = batch["input_ids"].masked_fill(mask == 0, -100)  # The loss ignores this label.
        return Output(self.network(**batch, labels=labels).loss, loss_weight=mask[:, 1:].sum())

    def training_step(self, batch: BatchEncoding) -> Output:
        output = self.score(batch)
        self.log("train/loss", output.loss, prog_bar=True)
        return output

    def validation_step(self, batch: BatchEncoding) -> Output:
        return self.score(batch)

    def validation_epoch_end(self, result: treadle.EpochResult[Output]) -> None:
        self.log("val/loss", result.mean("loss"), prog_bar=True)

    def on_fit_end(self) -> None:
        if (loss := self.trainer.callback_metrics.get("val/loss")) is not None:
            self.print(f"Loss on held-out text: {loss:.4f} (perplexity {math.exp(loss):.1f})")
        folder = f"{self.trainer.log_dir}/adapter"
        self.network.save_pretrained(folder, is_main_process=self.trainer.is_global_zero)
        self.print(f"Load it with peft.AutoPeftModelForCausalLM.from_pretrained({folder!r})")


class Paragraphs(treadle.DataModule):
    """A stream of a text's paragraphs, of which the first few are held out.

    Args:
        tokenizer: Its name on the Hugging Face Hub, or a folder.
        path: A UTF-8 text file, or a pattern such as `books/*.txt`. By default, Python's own help texts.
        max_tokens: Longer paragraphs are cut to this.
        held_out: How many paragraphs are kept for validation.
    """

    def __init__(
        self,
        tokenizer: str,
        path: str | None = None,
        max_tokens: int = 64,
        batch_size: int = 4,
        held_out: int = 32,
    ) -> None:
        super().__init__()
        self.path, self.max_tokens, self.batch_size, self.held_out = path, max_tokens, batch_size, held_out
        self.tokenizer = AutoTokenizer.from_pretrained(tokenizer, padding_side="right")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

    def prepare_data(self) -> None:
        if self.path is None:
            # The help texts repeat paragraphs, which would put held-out ones into the training set.
            paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
            self.default_file.parent.mkdir(parents=True, exist_ok=True)
            self.default_file.write_text("\n\n".join(paragraphs), "utf-8")

    @property
    def default_file(self) -> Path:
        return Path(self.trainer.default_root_dir, "python_help.txt")

    def paragraphs(self) -> IterableDataset:
        files = self.path or str(self.default_file)
        options = {"sample_by": "paragraph", "encoding": "utf-8-sig"}
        stream = load_dataset("text", data_files=files, split="train", streaming=True, **options)
        return stream.filter(lambda row: len(row["text"].split()) > 3)

    def train_dataloader(self) -> DataLoader:
        stream = self.paragraphs().skip(self.held_out).shuffle(seed=0, buffer_size=1000)
        return DataLoader(stream, self.batch_size, collate_fn=self.tokenize)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.paragraphs().take(self.held_out), self.batch_size, collate_fn=self.tokenize)

    def tokenize(self, rows: list[dict[str, str]]) -> BatchEncoding:
        texts = [" ".join(row["text"].split()) for row in rows]
        return self.tokenizer(
            texts, truncation=True, max_length=self.max_tokens, padding=True, return_tensors="pt"
        )
