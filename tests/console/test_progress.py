import io

import pytest

from rerank_ray.console import progress


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_bar_appears_only_in_a_terminal(monkeypatch, capsys, is_terminal):
    console = io.StringIO()
    console.isatty = lambda: is_terminal
    monkeypatch.setattr(progress, "get_console", lambda: console)
    with progress.ProgressReporter("scoring", 2000, "pairs") as reporter:
        reporter.advance(2000)
    assert ("0%|" in console.getvalue()) == is_terminal
    assert console.getvalue().endswith("  scoring: 2,000/2,000 pairs (0 s)\n")
    assert capsys.readouterr().out == "  scoring: 2,000/2,000 pairs (0 s)\n"
