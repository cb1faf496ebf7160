"""Training speed on one GPU beside the best setting of CrossEncoderTrainer (ST), with bf16 weights. It needs no Ray.

    python benchmarks/gpu_training.py --models minilm --work xquad

A step is 32 pairs with BCE, or 8 lists of 20 with RankNet. Both sides take the same steps, with dropout, and tokenizing
is timed. The steps run first as a warm-up, so that neither side is timed while it compiles or captures a graph.
"""

import argparse
import gc
import itertools
import tempfile
from concurrent.futures import wait

import torch
import training
import workloads

ROWS_PER_STEP = {"bce": 32, "ranknet": 8}


def count_pairs(rows):
    return sum(len(passages) for _, passages, _ in rows)


def release_memory():
    gc.collect()
    torch.cuda.empty_cache()


def measure_our_rate(model_directory, rows, loss):
    batch_size = ROWS_PER_STEP[loss]
    seconds = training.time_training_steps(
        model_directory, rows * 3, batch_size, loss, warm_up_steps=2 * len(rows) // batch_size
    )
    release_memory()
    return count_pairs(rows) / seconds


def measure_peer_rate(model_directory, rows, loss, setting, part_count):
    model = workloads.load_peer(model_directory, setting)
    batch_size = ROWS_PER_STEP[loss]
    warm_up_rows = rows * (2 if setting == "compiled with graphs" else 1)  # it captures a shape on its second use
    try:
        seconds = training.time_peer_steps(
            model, warm_up_rows + rows, batch_size, loss, part_count, warm_up_steps=len(warm_up_rows) // batch_size
        )
    except torch.OutOfMemoryError:
        print(f"ST ran out of memory with {setting} and {part_count} parts")
        seconds = float("inf")
    release_memory()
    return count_pairs(rows) / seconds


def list_peer_options(settings, loss):
    """Return each (setting, parts per step) to try. Graphs save launches, which do not limit a large step."""
    if loss == "bce":
        return [(setting, 1) for setting in settings]
    return [(setting, count) for setting in settings if setting != "compiled with graphs" for count in (1, 4)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=workloads.GPU_MODELS, choices=workloads.MODELS)
    parser.add_argument("--work", nargs="+", default=["xquad"])
    parser.add_argument("--loss", nargs="+", default=list(ROWS_PER_STEP), choices=ROWS_PER_STEP)
    parser.add_argument("--timed-pairs", type=int, default=960)
    parser.add_argument("--peer-settings", nargs="+", default=workloads.PEER_SETTINGS)
    arguments = parser.parse_args()
    training.init_single_process_group()
    lines = [
        "| Model | Work | Loss | Pairs a step | ST, pairs/s | ST's setting | Ours, pairs/s | Ratio |",
        "|---|---|---|--:|--:|---|--:|--:|",
    ]
    with tempfile.TemporaryDirectory() as scratch:
        directories = {name: workloads.prepare_model_directory(name, scratch) for name in arguments.models}
        peers = {name: {setting: training.start_peer() for setting in arguments.peer_settings} for name in directories}
        warm_up_rows = training.make_training_rows(
            "xnli", "bce", ROWS_PER_STEP["bce"]
        )  # short, so that all fit the GPU at once
        wait(
            peer.submit(measure_peer_rate, directories[name], warm_up_rows, "bce", setting, 1)
            for name in directories
            for setting, peer in peers[name].items()
        )
        for name, directory in directories.items():
            # The largest steps go first, since ST's graphs keep their memory.
            for loss, work in itertools.product(sorted(arguments.loss, reverse=True), arguments.work):
                step_pairs = count_pairs(training.make_training_rows(work, loss, ROWS_PER_STEP[loss]))
                rows = training.make_training_rows(
                    work, loss, ROWS_PER_STEP[loss] * max(arguments.timed_pairs // step_pairs, 1)
                )
                peer_rates = {
                    option: peers[name][option[0]].submit(measure_peer_rate, directory, rows, loss, *option).result()
                    for option in list_peer_options(arguments.peer_settings, loss)
                }
                print("ST, pairs/s:", {option: round(rate) for option, rate in peer_rates.items()})
                (setting, part_count), peer_rate = max(peer_rates.items(), key=lambda item: item[1])
                rate = measure_our_rate(directory, rows, loss)
                lines.append(
                    f"| {name} | {work} | {loss} | {step_pairs} | {peer_rate:,.0f} | {setting}, {part_count} parts "
                    f"| {rate:,.0f} | {rate / peer_rate:.1f} |"
                )
                print(lines[-1], flush=True)
            for peer in peers[name].values():
                peer.shutdown()
    print("\n".join(lines))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
