"""The Hugging Face Trainer on a small model with tied weights. It prints its losses."""

import tempfile

import torch
import transformers as hf

hf.set_seed(0)
config = hf.LlamaConfig(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    tie_word_embeddings=True,
)
model = hf.LlamaForCausalLM(config)
data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (32, 12))]
with tempfile.TemporaryDirectory() as folder:
    options = {"max_steps": 4, "logging_steps": 1, "learning_rate": 0.01, "disable_tqdm": True}
    arguments = hf.TrainingArguments(folder, save_steps=2, report_to=[], **options)
    arguments.per_device_train_batch_size = 8 // max(arguments.n_gpu, 1) // arguments.world_size
    trainer = hf.Trainer(model, arguments, train_dataset=data)
    trainer.train()
if trainer.is_world_process_zero():
    print("losses:", [entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
