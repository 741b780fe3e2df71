"""Hugging Face's Trainer teaches a small GPT-2 Python's own documentation, byte by byte.

python examples/hugging_face.py
gradwire launch --pservers=2 --trainers=2 -- python examples/hugging_face.py

A second run goes on from the Trainer's last checkpoint in --output.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

import gradwire.torch as gw

CONTEXT = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--output", type=Path, default="hugging_face_output")
    flags = parser.parse_args()
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    windows = [{"input_ids": x, "labels": x} for x in text.unfold(0, CONTEXT, CONTEXT)]

    set_seed(0)
    config = GPT2Config(
        vocab_size=256,
        bos_token_id=0,
        eos_token_id=0,
        n_positions=CONTEXT,
        n_embd=64,
        n_layer=2,
        n_head=4,
        attn_pdrop=0.0,
        embd_pdrop=0.0,
        resid_pdrop=0.0,
    )
    model = GPT2LMHeadModel(config)
    arguments = TrainingArguments(
        output_dir=flags.output,
        # With no GPU, the Trainer divides the data among the processes only if it is told this.
        use_cpu=not torch.cuda.is_available(),
        max_steps=flags.steps,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        adam_epsilon=1e-6,
        weight_decay=0.1,
        lr_scheduler_type="cosine",
        warmup_steps=flags.steps // 10,
        max_grad_norm=1.0,
        logging_steps=0.1,
        save_steps=0.25,
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=windows)
    trainer.optimizer = gw.DistributedOptimizer(trainer.create_optimizer(), model)

    flags.output.mkdir(parents=True, exist_ok=True)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(flags.output))
    trainer.save_model()


if __name__ == "__main__":
    main()
