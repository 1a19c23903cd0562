"""Ways to run `hybridattn compare` in a test."""

from typer.testing import CliRunner

from hybridattn.cli import app, measurement

TINY = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def compare(*arguments):
    return CliRunner().invoke(app, ["compare", *map(str, arguments)], catch_exceptions=False)


def measure_here(job, patched):
    """A worker's last result, without the seconds that a new process takes to import PyTorch."""
    return list(measurement.measure(job, patched, lambda _: None))[-1]


def assert_refused(result, message):
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr.strip().splitlines()[-1]
    assert "Traceback" not in result.stderr
