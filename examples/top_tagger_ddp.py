"""Train the tagger of top_tagger.py on several processes, with PyTorch's DistributedDataParallel.

    torchrun --nproc-per-node 2 examples/top_tagger_ddp.py [--epochs N] [--fsdp]

Nothing here knows about fusion. Each process takes an equal share of every batch, so the steps are a single one's.
"""

import argparse
import os
import sys

import torch
import torch.distributed as dist
from top_tagger import BATCH, EPOCHS, TARGET_AUC, Tagger, features, load_data, loss, roc
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import equifuse


def distribute(model: Tagger, fsdp: bool) -> nn.Module:
    if not fsdp:
        return nn.parallel.DistributedDataParallel(model)
    # Shard whole fused blocks. Sharding a block's child would split its program in two.
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model.embed, *model.blocks, model.head, model):
        fully_shard(module, mesh=mesh)
    return model


def train(model: nn.Module, inputs: list[Tensor], labels: Tensor, epochs: int) -> None:
    rank, processes = dist.get_rank(), dist.get_world_size()
    steps = len(labels) // BATCH
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1e-2, total_steps=epochs * steps)
    for epoch in range(epochs):
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(epoch))  # the same everywhere
        total = torch.zeros(())
        for batch in order.split(BATCH)[:steps]:
            optimizer.zero_grad()
            value = loss(model, inputs, labels, batch[rank::processes])
            value.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            total += value.detach()
        dist.all_reduce(total)
        if rank == 0:
            print(f"Epoch {epoch + 1}: loss {total / (steps * processes):.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--fsdp", action="store_true", help="shard the parameters with FSDP2")
    options = parser.parse_args()
    if not dist.is_torchelastic_launched():
        parser.error("Start this with torchrun --nproc-per-node 2.")
    dist.init_process_group("gloo")
    rank, processes = dist.get_rank(), dist.get_world_size()
    if BATCH % processes:
        parser.error(f"A batch of {BATCH} jets cannot be shared equally by {processes} processes.")

    torch.manual_seed(0)
    momenta, labels = load_data()
    split = 3 * len(labels) // 4
    inputs = [x.float() for x in features(momenta)]
    model = distribute(Tagger(), options.fsdp)
    train(model, [x[:split] for x in inputs], labels[:split], options.epochs)

    # Every process takes part in these calls, since FSDP gathers the parameters for them.
    auc = torch.trapezoid(*roc(model, [x[split:] for x in inputs], labels[split:]))
    with torch.no_grad():
        kernels = equifuse.explain(model, *(x[:BATCH] for x in inputs)).kernels
    if rank == 0:
        print(f"Held-out AUC {auc:.4f}, from {processes} processes with {kernels} fused kernels in a forward pass.")
    sys.stdout.flush()
    dist.barrier()
    dist.destroy_process_group()
    if options.epochs >= EPOCHS and not auc >= TARGET_AUC:
        sys.exit(f"The held-out AUC should be at least {TARGET_AUC}.")


if __name__ == "__main__":
    main()
    # Gloo's threads outlive their group, and abort the process if they free a tensor while Python shuts down.
    os._exit(0)
