"""Our server, with the one layer that the callers ask for."""

from contextlib import ExitStack
from pathlib import Path

from harness import SERVER, Server, StartupError
from programs import Failed


def start_server(
    stack: ExitStack,
    model: str,
    *flags: str,
    env: dict[str, str] | None = None,
    program: Path = SERVER,
) -> Server:
    try:
        return stack.enter_context(
            Server(f"synthetic:{model}", "--layers=0", *flags, env=env, program=program)
        )
    except StartupError as error:
        raise Failed(f"the server did not start: {str(error)[-500:]}") from error
