"""An FSDP2 job beside torch.distributed.checkpoint (DCP): on the disk, on a slow disk, and in a distant bucket."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import fsspec
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import unified_ckpt
from benchmarks.jobs import new_fsdp_job
from benchmarks.measuring import emptied, everyones, sync
from benchmarks.slow_storage import slow_disk
from unified_ckpt.storage import open_store
from unified_ckpt.storage.remote import PART_BYTES

THREADS = 4  # DCP's default is 1, which is slower


def dcp_state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))


def dcp_load(model, optimizer, reader):
    state = dcp_state(model, optimizer)
    dcp.load(state, storage_reader=reader)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def save_in_turns(figures, label, folder, job, rounds):
    for _ in range(rounds):
        writer = dcp.FileSystemWriter(emptied(folder / "dcp"), thread_count=THREADS)
        with figures.measure(f"{label}: DCP"):
            dcp.save(dcp_state(*job), storage_writer=writer)
        emptied(folder / "ours")
        with figures.measure(f"{label}: ours"):
            unified_ckpt.save(folder / "ours", *job)


def saving(figures, folder, settings):
    save_in_turns(figures, "FSDP2 save", folder, new_fsdp_job(settings.millions), settings.rounds)


def resuming(figures, folder, settings):
    job = new_fsdp_job(settings.millions)
    for _ in range(settings.rounds):
        sync(folder / "dcp", forget=True)
        with figures.measure("FSDP2 resume: DCP"):
            dcp_load(*job, dcp.FileSystemReader(folder / "dcp"))
        sync(folder / "ours", forget=True)
        with figures.measure("FSDP2 resume: ours"):
            unified_ckpt.load(folder / "ours", *job)


def saving_slowly(figures, folder, settings):
    job = new_fsdp_job(settings.millions)
    with slow_disk(emptied(folder) / "clock"):
        save_in_turns(figures, "slow save", folder, job, settings.rounds)


def saving_to_a_bucket(figures, folder, settings):
    job = new_fsdp_job(settings.millions)
    for _ in range(settings.rounds):
        forget(f"{settings.url}/dcp")
        with figures.measure("S3 save: DCP"):
            dcp.save(dcp_state(*job), storage_writer=FsspecWriter(f"{settings.url}/dcp", thread_count=THREADS))
        forget(f"{settings.url}/ours")
        with figures.measure("S3 save: ours"):
            unified_ckpt.save(f"{settings.url}/ours", *job)
        fsspec.filesystem("s3").invalidate_cache()
        nbytes = fsspec.filesystem("s3").du(f"{settings.url}/ours")
        bare_upload(figures, f"{settings.url}/bare", nbytes // dist.get_world_size())


def bare_upload(figures, url, nbytes):
    """The server's ceiling: parts from one buffer, several at a time, with no copy and no commit of ours."""
    store, part = open_store(url), os.urandom(PART_BYTES)
    service, key = store.service, store.key(str(dist.get_rank()))
    store.entries()  # connects
    with figures.measure("S3 save: bare uploads"), ThreadPoolExecutor(8) as pool:
        upload = service.begin(key, "note")
        parts = [part[: nbytes - start] for start in range(0, nbytes, PART_BYTES)]
        receipts = pool.map(partial(service.put_part, key, upload), range(1, len(parts) + 1), parts)
        service.complete(key, upload, "note", list(receipts))
    forget(url)


def resuming_from_a_bucket(figures, folder, settings):
    job = new_fsdp_job(settings.millions)
    for _ in range(settings.rounds):
        with figures.measure("S3 resume: DCP"):
            dcp_load(*job, FsspecReader(f"{settings.url}/dcp"))
        with figures.measure("S3 resume: ours"):
            unified_ckpt.load(f"{settings.url}/ours", *job)


def forget(url):
    bucket = fsspec.filesystem("s3")
    bucket.invalidate_cache()
    if dist.get_rank() == 0 and (keys := bucket.find(url)):
        bucket.rm(keys)
    everyones(None)
    bucket.invalidate_cache()
