"""Reading of a collection without Ray, from settings as a recipe has them."""

import re

import yaml

from rerank_ray.collections.normalization import merge_collection_tables, read_collection_tables, read_trec_qrels
from rerank_ray.collections.source import CollectionSource
from rerank_ray.formats import trec
from rerank_ray.recipe_loader import load_recipe
from rerank_ray.runtime.stage import Context
from rerank_ray.storage.output_directory import OutputDirectory

CORPUS_TSV = "d1\tThe pool opens at seven.\nd2\tDogs are welcome.\n"
QUERIES_TSV = "q1\twhen does the pool open\nq2\tcan I bring a dog\n"
QRELS_TSV = "q1\t0\td1\t1\nq2\t0\td2\t1\n"
EXPECTED_QRELS = {("q1", "d1"): 1, ("q2", "d2"): 1}
PRODUCT_FILES = {
    "product.csv": "product_id,product_name,product_description,price\n1,Pool,Opens at seven.,5\n2,Pets,Welcome.,9\n",
    "query.csv": "query_id,query\n1,when does the pool open\n2,can I bring a dog\n",
    "label.csv": "id,query_id,product_id,label\n0,1,1,Exact\n1,1,2,Irrelevant\n2,2,2,Partial\n",
}


def write_files(directory, content_by_path):
    for relative_path, content in content_by_path.items():
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(directory)


def make_source(**settings):
    recipe = load_recipe({"output": "unused", "evaluate": {"sets": {"set": settings}}})
    context = Context(OutputDirectory(""), 0, "auto", False)
    return CollectionSource("set", recipe.evaluate.sets["set"], context, "test")


def read_tables(**settings):
    layout = make_source(**settings).layout
    batches = [tables for task in layout.read_tasks for tables in read_collection_tables(task)]
    for file in layout.trec_files:
        is_run = file.file_type == "run"
        batches.append(
            {"run": trec.read_file(file.url, "run", file.options.encoding)} if is_run else read_trec_qrels(file)
        )
    return merge_collection_tables(batches)


def get_scores(pairs):
    return {(row["query"], row["document"]): row["score"] for row in pairs.to_pylist()}


def parse_advice(error, key):
    """Return the first `KEY: VALUE` in backticks in the error's message, as YAML."""
    return yaml.safe_load(re.search(rf"`({key}: [^`]*)`", str(error.value))[1])
