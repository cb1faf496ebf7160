"""The output depends only on the content of the input."""

import random

from tests.support.data import generate_sentence, run_curate, write_jsonl, write_pairs


def curate_from_files(directory, pairs, questions, file_count):
    """Distribute each source over `file_count` files. Return the summary and the kept rows."""
    for file_index in range(file_count):
        write_pairs(directory / f"pairs/{file_index}.jsonl", pairs[file_index::file_count])
        write_jsonl(directory / f"qa/{file_index}.jsonl", questions[file_index::file_count])
    sources = {kind: {"kind": kind, "path": str(directory / kind), "cap": 500} for kind in ("pairs", "qa")}
    summary, kept_rows, _ = run_curate(directory / "output", sources, steps={"max_class_ratio": 1.1})
    return summary, list(map(repr, kept_rows))


def test_output_is_independent_of_row_order_file_count_and_cpu_count(cluster, tmp_path, monkeypatch):
    rng = random.Random(0)
    pairs = []
    for query_index in range(300):
        query, passage = generate_sentence(rng, 14), generate_sentence(rng, 14)
        # In a chain of edits, the order of comparisons decides which rows are kept.
        for _ in range(5):
            position = rng.randrange(60)
            passage = passage[:position] + "щ" + passage[position + 1 :]
            pairs.append((query, passage, query_index % 4 > 0))
    questions = [
        {"question": generate_sentence(rng, 3, "абв"), "context": generate_sentence(rng, 30, "абв")} for _ in range(100)
    ]
    expected_summary, expected_rows = curate_from_files(tmp_path / "one_file", pairs, questions, file_count=1)
    # The input must reach every step that selects among rows.
    assert {"near_duplicate", "cap", "class_balance"} <= expected_summary["dropped"].keys()

    rng.shuffle(pairs)
    rng.shuffle(questions)
    rows_by_cpu_count = {}
    for cpu_count in (7, 2):  # with 2, a task reads several files
        monkeypatch.setattr("rerank_ray.runtime.resources.get_max_cpu_count", lambda count=cpu_count: count)
        actual_summary, actual_rows = curate_from_files(tmp_path / str(cpu_count), pairs, questions, file_count=9)
        assert actual_summary == expected_summary
        assert sorted(actual_rows) == sorted(expected_rows)
        rows_by_cpu_count[cpu_count] = actual_rows
    assert rows_by_cpu_count[2] == rows_by_cpu_count[7]
