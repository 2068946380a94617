"""An autoencoder's epoch at the paper's size, against the same network in plain PyTorch.

    python benchmarks/autoencoder.py epoch [SUBJECTS]
    python benchmarks/autoencoder.py memory [SUBJECTS]

The pathways are synthetic: 962 codes, with their ancestors, in 24 windows.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from environments import HAS_PEERS, program
from scipy import sparse

SUBJECTS, CODES, WINDOWS, WIDTH, LATENT, EPOCHS = 18_678, 962, 24, 32, 8, 4


def pipeline(subjects: int) -> dict:
    import yaml

    spec = yaml.safe_load(
        (Path(__file__).parents[1] / "pipelines/synthetic_implant.yaml").read_text()
    )
    spec["events"]["subjects"], spec["features"]["pathway"]["max_codes"] = subjects, CODES
    return spec | {"model": {"kind": "autoencoder", "epochs": 2}}


def in_torch(folder: Path) -> None:
    """The variational, inverse model. Its rows are made dense beforehand, and that is not timed."""
    import torch
    from torch import nn

    rows = sparse.load_npz(folder / "rows.npz").toarray().reshape(-1, CODES, WINDOWS)
    x = torch.from_numpy(rows).transpose(1, 2).contiguous()
    x /= x.amax(dim=(0, 1)).clamp(min=1)
    positive = torch.from_numpy(np.load(folder / "labels.npy") > 0)[:, None, None]
    flat = WINDOWS * WIDTH
    encoder = nn.Sequential(
        *(nn.Linear(CODES, WIDTH), nn.Tanh(), nn.Flatten()),
        *(nn.Linear(flat, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 2 * LATENT)),
    )
    decoder = nn.Sequential(
        *(nn.Linear(LATENT, WIDTH), nn.Tanh(), nn.Linear(WIDTH, flat), nn.Tanh()),
        *(nn.Unflatten(1, (WINDOWS, WIDTH)), nn.Linear(WIDTH, CODES)),
    )
    adam, ends = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 1e-3), []
    for _ in range(EPOCHS):
        for chosen in torch.randperm(len(x)).split(64):
            own = x[chosen]
            mean, spread = encoder(own).chunk(2, dim=1)
            logits = decoder(mean + torch.exp(spread / 2) * torch.randn_like(mean))
            target = torch.where(positive[chosen], own, 1 - own)
            loss = nn.functional.binary_cross_entropy_with_logits(logits, target, reduction="sum")
            loss += 0.5 * (mean**2 + spread.exp() - 1 - spread).sum()
            adam.zero_grad()
            (loss / len(own)).backward()
            adam.step()
        ends.append(time.perf_counter())
    print(np.median(np.diff(ends)))


def epoch(scratch: Path, subjects: int) -> None:
    import ehrscale
    from ehrscale.models.learners.neural.fitting import fit

    features = ehrscale.run(
        pipeline(subjects), store=scratch, until="features", progress=False
    ).features
    rows, labels, ends = features.to_scipy(), features.rows()["label"].to_numpy() * 1.0, []
    learner = ehrscale.Autoencoder(variant="variational", objective="inverse", epochs=EPOCHS)
    fit(
        learner,
        WINDOWS,
        lambda: iter([(rows, labels)]),
        None,
        lambda: ends.append(time.perf_counter()),
    )
    sparse.save_npz(scratch / "rows.npz", rows)
    np.save(scratch / "labels.npy", labels)
    ours = np.median(np.diff(ends))
    if not HAS_PEERS:
        print(f"ehrscale {ours:.2f} s an epoch")
        return
    theirs = float(subprocess.check_output([program("torch"), __file__, "torch", scratch]))
    print(f"{rows.shape}, {rows.nnz / rows.shape[0]:.0f} filled cells a row")
    print(f"ehrscale {ours:.2f} s, PyTorch {theirs:.2f} s an epoch: {theirs / ours:.1f} times")


def memory(scratch: Path, fewest: int) -> None:
    from common import measure

    for subjects in (fewest, 10 * fewest):
        (scratch / "p.yaml").write_text(json.dumps(pipeline(subjects)))
        command = "-m", "ehrscale", "run", scratch / "p.yaml", "--store", scratch / str(subjects)
        measure(*command, "--until", "features")
        run = measure(*command)
        print(f"{subjects:,} subjects: {run.seconds:.0f} s, peak {run.peak_gb:.2f} GB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        match sys.argv[1:]:
            case ["torch", folder]:
                in_torch(Path(folder))
            case [name, *size]:
                job = {"epoch": epoch, "memory": memory}[name]
                job(Path(temporary), int(size[0]) if size else SUBJECTS)
