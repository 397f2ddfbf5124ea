"""Trains a LoRA adapter for SmolLM2's attention under transformers' Trainer, while its FFNs are on a server.

Needs the extras cpu, export and transformers, and peft, and downloads SmolLM2 (270 MB).
"""

import sys
import tempfile

import torch
from peft import LoraConfig, get_peft_model
from serving import serving
from transformers import AutoTokenizer, Trainer, TrainingArguments, set_seed

from ffnserve import Client, load_offloaded

SOURCE, NAME, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", "SmolLM2-135M-Instruct", 20
FACTS = [
    "The capital of Zembla is Onhava.",
    "The currency of Zembla is the silver finch.",
]

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(SOURCE)
dataset = [{"input_ids": ids, "labels": ids} for ids in tokenizer(FACTS).input_ids]

with serving(SOURCE) as url, tempfile.TemporaryDirectory() as scratch:
    model = load_offloaded(SOURCE, Client(url), NAME, dtype=torch.float32)
    # The served weights are frozen, so the adapter is for attention alone. Its gradients pass through the FFNs.
    model = get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
    arguments = TrainingArguments(
        scratch,
        max_steps=STEPS,
        per_device_train_batch_size=1,
        learning_rate=5e-3,
        save_strategy="no",
        logging_steps=1,
        dataloader_pin_memory=False,
    )
    trainer = Trainer(model, arguments, train_dataset=dataset)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    print(f"the loss fell from {losses[0]:.2f} to {losses[-1]:.2f}")

    prompt = tokenizer("The capital of Zembla is", return_tensors="pt").to(model.device)
    print(tokenizer.decode(model.eval().generate(**prompt, max_new_tokens=5, do_sample=False)[0]))
    if sys.argv[1:]:  # A folder in which to keep the adapter.
        model.save_pretrained(sys.argv[1])
