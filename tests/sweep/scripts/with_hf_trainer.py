"""Hugging Face's Trainer, on a tiny BERT that learns whether a sequence holds the token 1."""

import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    set_seed,
)

[arguments] = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
set_seed(0)
rows = [{"input_ids": ids, "labels": int(1 in ids)} for ids in torch.randint(12, (400, 8))]
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
trainer = Trainer(
    BertForSequenceClassification(BertConfig(vocab_size=12, num_hidden_layers=1, **sizes)),
    arguments,
    train_dataset=rows[:300],
    eval_dataset=rows[300:],
    compute_metrics=lambda out: {"accuracy": (out.predictions.argmax(1) == out.label_ids).mean()},
)
trainer.train()
trainer.save_state()
