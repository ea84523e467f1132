"""The other side of benchmarks/fine_tuning.py, which gives it its job as JSON."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers


def main() -> None:
    job = json.loads(sys.argv[1])
    folder = Path(job["folder"])
    tokens = torch.from_numpy(np.load(folder / "tokens.npy"))
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    model.eval()  # which turns dropout off
    with torch.no_grad():
        np.save(folder / "logits.npy", model(tokens[0, :1, :-1]).logits.numpy())
    if job["rank"]:
        import peft

        rank = job["rank"]
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
        )
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, job["rate"], weight_decay=0, fused=True)

    def loss_of(batch: torch.Tensor) -> torch.Tensor:
        logits = model(batch[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    forward = torch.compile(loss_of) if job["compiled"] else loss_of
    found: dict[str, list[float]] = {"losses": [], "step_ms": []}
    for step, batch in enumerate(tokens, 1):
        # Ours is Keras's Adam, which adds epsilon before the correction of the bias.
        optimizer.param_groups[0]["eps"] = 1e-8 / (1 - 0.999**step) ** 0.5
        started = time.perf_counter()
        loss = forward(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        found["losses"].append(loss.item())
        found["step_ms"].append((time.perf_counter() - started) * 1e3)
    model.save_pretrained(folder / "peer")
    torch.save(optimizer.state_dict(), folder / "peer" / "optimizer.pt")
    (folder / "peer.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main()
