"""The command, run in this process."""

from click.testing import CliRunner

from vfx_stylize_cli.main import main


def invoke_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def run_command(*arguments):
    result = invoke_command(*arguments)
    assert result.exit_code == 0, result.output
    return result
