import rerank_ray
from tests.support.data import read_rows, write_pairs

QUERY = "как оформить ежегодный оплачиваемый отпуск сотруднику отдела продаж в этом году"
PASSAGE = "заявление подают через кадровый портал не позднее чем за две недели до начала отдыха"
TRAIN_ONLY_STEPS = {"val_share": 0, "test_share": 0}


def write_pair_source(path, rows, **settings):
    """Write `rows` to `path`, and return the settings of a source that reads them."""
    return {"kind": "pairs", "path": write_pairs(path, rows), **settings}


def build_recipe(output_directory, sources, steps=None, **other_sections):
    """Run every stage of the recipe. Return the stages' summaries and the curated rows."""
    recipe = {"output": str(output_directory), "curate": {"sources": sources, "steps": steps or {}}, **other_sections}
    return rerank_ray.build(recipe), read_rows(output_directory / "dataset")
