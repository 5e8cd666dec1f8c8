"""The side of transformers in oracle.rs. It prints one line of JSON."""

import json
import sys
from pathlib import Path

import peft
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

STEPS, BATCH, SEQ_LEN = 6, 4, 20


def greedy(model: torch.nn.Module) -> list[int]:
    prompt = torch.tensor([[7, 8, 9, 50, 4, 77, 23]])
    tokens = model.eval().generate(input_ids=prompt, attention_mask=prompt * 0 + 1, max_new_tokens=12, do_sample=False)
    return tokens[0, prompt.shape[1] :].tolist()


def train(folder: Path, data: Path) -> object:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="30KB")
    before = greedy(model)
    rows = [torch.tensor([json.loads(line)["input_ids"][:SEQ_LEN]]) for line in data.read_text().splitlines()]
    groups = [
        {"params": [it for it in model.parameters() if (it.dim() > 1) == is_matrix], "weight_decay": 0.1 * is_matrix}
        for is_matrix in (False, True)
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 1, STEPS)
    losses = []
    model.train()
    for step in range(STEPS):
        batch = [rows[(step * BATCH + at) % len(rows)] for at in range(BATCH)]
        total = torch.stack([model(row, labels=row).loss * (row.numel() - 1) for row in batch]).sum()
        loss = total / sum(row.numel() - 1 for row in batch)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        optimizer.step()
        schedule.step()
        losses.append(round(loss.item(), 6))
    return {"losses": losses, "greedy": [before, greedy(model)]}


def load(trained: Path, adapted: Path) -> object:
    models = []
    for folder in (trained, adapted):
        model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values()), report
        assert AutoTokenizer.from_pretrained(folder).chat_template
        models.append(model)
    models.append(peft.AutoPeftModelForCausalLM.from_pretrained(adapted / "adapter"))
    ids = torch.arange(20).unsqueeze(0)
    torch.testing.assert_close(models[1](ids).logits, models[2](ids).logits, atol=1e-4, rtol=0)
    return [greedy(model) for model in models]


print(json.dumps({"train": train, "load": load}[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))))
