import logging
import re
import sys
import warnings

import pytest

from edgequant import AccuracyWarning
from edgequant.utils.terminal import show_progress, suppress_upstream_logs


def log_from_upstream():
    code = "import logging; logging.getLogger('vela').warning('upstream')"
    exec(compile(code, "/site-packages/executorch/backends/arm.py", "exec"), {})


def test_only_upstream_logs_are_hidden_and_only_in_the_block(caplog):
    with suppress_upstream_logs():
        log_from_upstream()
        logging.getLogger("application").warning("own")
        logging.root.setLevel(logging.INFO)
    log_from_upstream()
    assert caplog.messages == ["own", "upstream"]
    assert logging.root.level == logging.WARNING


def test_the_debug_level_shows_upstream_logs(caplog):
    with caplog.at_level(logging.DEBUG, "edgequant"), suppress_upstream_logs():
        log_from_upstream()
    assert caplog.messages == ["upstream"]


def test_accuracy_warnings_stay_visible():
    with pytest.warns(AccuracyWarning), suppress_upstream_logs():
        warnings.warn("too low", AccuracyWarning, stacklevel=1)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_bar_is_drawn_only_in_a_terminal(is_terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with show_progress() as on_progress:
        on_progress("Calibrating", 0.5)
    assert bool(re.search("50%.* Calibrating", capsys.readouterr().err)) == is_terminal
