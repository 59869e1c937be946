import contextlib
import io
import logging
import os
import sys

import psutil
import pytest

import safeproc
from safeproc.engine._output import _Source
from safeproc.process._proc import is_gvisor

from harness import wait_until
from probes import Probe, strike


@pytest.mark.parametrize("method", ["fork", "template"])
def test_output_arrives_with_its_rank(method, capsys):
    def speak():
        print("%s {0} é\nsecond line")
        os.write(2, b"from C \xff\n")
        os.system("echo from a child")

    with safeproc.launch(Probe, world_size=2, start_method=method) as engines:
        engines[1].call("run", speak)
    out, err = capsys.readouterr()
    assert out.splitlines()[-3:] == [
        "[rank 1] %s {0} é",
        "[rank 1] second line",
        "[rank 1] from a child",
    ]
    assert "[rank 1] from C \ufffd\n" in err


def test_an_unfinished_line_and_the_last_words_arrive():
    # Not capsys, which loses what is written while it is being read.
    with contextlib.redirect_stdout(io.StringIO()) as out, safeproc.launch(Probe) as engines:
        engines.call("run", print, "loading", end="", flush=True)
        wait_until(out.getvalue)
        with pytest.raises(safeproc.WorkerDiedError):
            engines.call("run", lambda: (print(", failed"), strike("SIGKILL")))
    assert out.getvalue() == "[rank 0] loading, failed\n"


def test_a_flood_of_output_blocks_nothing(capsys):
    with safeproc.launch(Probe) as engines:
        engines.call("run", lambda: sys.stdout.writelines(f"{n}\n" for n in range(50_000)))
    assert capsys.readouterr().out == "".join(f"[rank 0] {n}\n" for n in range(50_000))


@pytest.mark.parametrize("method", ["fork", "template"])
def test_log_records_reach_the_owners_handlers_once(method, caplog):
    def log():
        logger = logging.getLogger("my.engine")
        logger.debug("below the level")
        logger.info("%d%% of %s", 50, "\udcff a\nb")
        try:
            strike("exception")
        except ZeroDivisionError:
            logger.exception("failed")

    caplog.set_level(logging.INFO, "my")
    with safeproc.launch(Probe, world_size=2, start_method=method) as engines:
        engines[1].call("run", log)
    assert [(r.name, r.levelname, r.rank, r.getMessage()) for r in caplog.records] == [
        ("my.engine", "INFO", 1, "[rank 1] 50% of \udcff a\nb"),
        ("my.engine", "ERROR", 1, "[rank 1] failed"),
    ]
    assert "ZeroDivisionError: on purpose" in caplog.text


@pytest.mark.skipif(is_gvisor(), reason="a process cannot change its title here")
@pytest.mark.parametrize("method", ["fork", "template"])
def test_ps_shows_the_rank(method):
    with safeproc.launch(Probe, world_size=2, start_method=method) as engines:
        process = psutil.Process(engines.pids[1])
        assert process.name() == "safeproc-rank1"
        assert " ".join(process.cmdline()).startswith("safeproc-rank1")


def test_a_progress_bars_line_has_one_prefix(capsys):
    with safeproc.launch(Probe) as engines:
        engines.call("run", lambda: [os.write(1, each) for each in (b"\r1%", b"\r9%", b"\r\n")])
    assert capsys.readouterr().out == "\r[rank 0] 1%\r[rank 0] 9%\r\n"


def test_a_long_log_record_is_kept_in_pieces_until_its_end(caplog):
    source, piece = _Source(0, "rank 0", "log"), b"x" * 1000
    source.feed(b'{"name": "long", "levelno": 30, "message": "')
    for _ in range(100):
        source.feed(piece)
    assert max(map(len, source.partial)) == len(piece)
    source.feed(b'"}\n')
    assert caplog.messages == ["[rank 0] " + "x" * 100_000]
