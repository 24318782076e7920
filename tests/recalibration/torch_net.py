"""The reference net in PyTorch. Under torchrun, each rank recalibrates it and saves what it got."""

import gc
import os
import sys
import weakref

import numpy as np
import torch

# Imported later, as DistributedDataParallel would, it keeps the process group for good in its default arguments.
import torch.distributed.nn
from torch import distributed, nn

import bnfold
from tests.recalibration.reference import EPSILON, in_batches, kernels, sorted_data


def network():
    model = nn.Sequential()
    for kernel in kernels():
        dense = nn.Linear(*kernel.shape, bias=False)
        dense.weight.data.copy_(torch.from_numpy(kernel.T))
        model.extend([dense, nn.BatchNorm1d(kernel.shape[1], EPSILON), nn.ReLU(), nn.Dropout()])
    return model


def stored(model):
    norms = [layer for layer in model.modules() if hasattr(layer, "running_var")]
    return np.array([(layer.running_mean.numpy(), layer.running_var.numpy()) for layer in norms])


def recalibrate_shard(folder):
    rank, x = distributed.get_rank(), sorted_data()
    model, shard = nn.parallel.DistributedDataParallel(network()), in_batches(x[70:] if rank else x[:70], 16)
    results = {
        "fits": stored(bnfold.recalibrate(model, shard)[0]),
        "empty": stored(bnfold.recalibrate(model, x if rank else [])[0]),
        "streamed": stored(bnfold.recalibrate(model, shard, memory=20_000)[0]),
        "exact": stored(bnfold.recalibrate(model, shard, memory=20_000, exact=True, inplace=True)[0]),
    }
    if rank:
        results["alone"] = stored(bnfold.recalibrate(model, shard, distributed=False)[0])
    try:
        bnfold.recalibrate(model, "data.npy" if rank else shard)
    except bnfold.InputError as error:
        results["failure"] = str(error)
    np.savez(f"{folder}/{rank}.npz", **results)


def main(folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    distributed.init_process_group("gloo")
    group = weakref.ref(distributed.group.WORLD)
    recalibrate_shard(folder)
    gc.collect()
    distributed.destroy_process_group()
    # A gloo thread that outlives the interpreter aborts the process, if it still has a tensor to free.
    assert group() is None


if __name__ == "__main__":
    main(sys.argv[1])
