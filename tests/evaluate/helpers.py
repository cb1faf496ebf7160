"""A four-document evaluation set, and functions that write and evaluate it."""

import contextlib
import dataclasses
import io
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import rerank_ray
from rerank_ray.formats import trec
from tests.support.data import write_jsonl

CORPUS = {
    "7": "Paris is the capital of France",
    "007": "Bond is a spy",
    "c": "Cats purr when happy",
    "d d": "France makes wine",
}
QUERIES = {"q1": "capital of France", "q2": "why do cats purr", "q3": "secret agent", "unjudged": "anything"}
QRELS = [("q1", "7", 1), ("q2", "c", 1), ("q3", "007", 1)]


@dataclasses.dataclass(frozen=True)
class Evaluation:
    output_directory: Path
    summary: dict
    stdout: str

    def read_run_scores(self, set_name, system):
        """Return the scores of a system's run file by (query id, document id)."""
        rows = trec.read_file(f"{self.output_directory}/evaluation/runs/{set_name}/{system}.trec", "run").to_pylist()
        return {(row["query"], trec.unescape_id(row["document"])): row["score"] for row in rows}


def run_evaluate(output_directory, sets, **settings):
    recipe = {"output": str(output_directory), "precision": "fp32", "evaluate": {"sets": sets, **settings}}
    with contextlib.redirect_stdout(io.StringIO()) as stdout:  # a module-scoped fixture cannot use capsys
        summary = rerank_ray.build(recipe)["evaluate"]
    return Evaluation(output_directory, summary, stdout.getvalue())


def write_beir_set(directory, qrels=QRELS):
    documents = [{"_id": document_id, "title": "", "text": text} for document_id, text in CORPUS.items()]
    documents[0]["_id"] = 7  # an integer id must match "7" in the qrels, and not "007"
    write_jsonl(directory / "corpus.jsonl", documents)
    write_jsonl(directory / "queries.jsonl", [{"_id": query_id, "text": text} for query_id, text in QUERIES.items()])
    (directory / "qrels").mkdir()
    (directory / "qrels/train.tsv").write_text("query-id\tcorpus-id\tscore\nunjudged\tc\t1\n")
    qrels_lines = "".join(f"{query_id}\t{document_id}\t{grade}\r\n" for query_id, document_id, grade in qrels)
    (directory / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\r\n" + qrels_lines)
    return str(directory)


def write_mteb_set(directory, candidates, subset_prefixes=("",)):
    """Write an MTEB reranking set. `candidates` has a list of document ids for each query id."""
    tables = {
        "corpus": [{"id": document_id, "text": text} for document_id, text in CORPUS.items()],
        "queries": [{"id": query_id, "text": text} for query_id, text in QUERIES.items()],
        "qrels": [dict(zip(("query-id", "corpus-id", "score"), row, strict=True)) for row in QRELS],
        "top_ranked": [{"query-id": query_id, "corpus-ids": ids} for query_id, ids in candidates.items()],
    }
    for prefix in subset_prefixes:
        for name, rows in tables.items():
            table_directory = directory / f"{prefix}{name}"
            table_directory.mkdir(parents=True)
            pq.write_table(pa.Table.from_pylist(rows), table_directory / "dev-00000-of-00001.parquet")
    return str(directory)
