"""Prints what PyTorch gives for the figures that `finetune` and `serve` must match.

    python reference.py MODEL TEXT CONTEXT STEPS RATE PROMPT MAX_TOKENS

Each step takes all windows of the text, as `finetune` does if its --batch is their number.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast


def main() -> None:
    name, text, context, steps, rate, prompt, max_tokens = sys.argv[1:]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.eval()  # No dropout.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(name)

    tokens = tokenizer.encode(prompt)
    ends = torch.tensor(model.generation_config.eos_token_id)
    for _ in range(int(max_tokens)):
        best = int(model(torch.tensor([tokens])).logits[0, -1].argmax())
        if (ends == best).any():
            break
        tokens.append(best)
    print(json.dumps(tokenizer.decode(tokens, clean_up_tokenization_spaces=False)))

    tokens, length = tokenizer.encode(Path(text).read_text()), int(context)
    starts = [min(it, len(tokens) - 1 - length) for it in range(0, len(tokens) - 1, length)]
    windows = torch.tensor([tokens[start : start + length + 1] for start in starts])
    optimizer = torch.optim.Adam(model.parameters(), lr=float(rate))
    for step in range(1, int(steps) + 1):
        scores = model(windows[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(scores.flatten(0, 1), windows[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        print(f"step {step}  batch {len(windows)}  loss {loss.item():.6f}  norm {norm.item():.4f}")


if __name__ == "__main__":
    main()
