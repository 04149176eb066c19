import logging
import subprocess
import sys
import threading
import time

import pytest

from surgery import progress


def shown(capsys):
    for thread in threading.enumerate():
        if thread.name == "surgery-progress":
            thread.join()
    return capsys.readouterr().err


@pytest.fixture(autouse=True)
def impatient(monkeypatch, capsys, caplog):
    shown(capsys)
    monkeypatch.setattr(progress, "PATIENCE", 0.1)
    monkeypatch.setattr(progress, "_TICK", 0.05)
    caplog.set_level(logging.INFO, "surgery")


def test_a_long_wait_is_shown_and_logged(capsys, caplog):
    with progress.task("Waiting"):
        text, end = "", time.monotonic() + 20
        while "Waiting [" not in text and time.monotonic() < end:
            time.sleep(0.05)
            text += capsys.readouterr().err
    assert "Waiting [" in text
    assert [(record.name, record.message[:12]) for record in caplog.records] == [("surgery", "Waiting took")]


def test_a_short_one_is_neither(capsys, caplog, monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE", 60)
    with progress.task("Waiting"):
        time.sleep(0.05)
    assert shown(capsys) == "" and not caplog.records


def test_importing_configures_no_logging():
    code = "from surgery.progress import log; assert not (log.hasHandlers() or log.level)"
    subprocess.run([sys.executable, "-c", code], check=True)
