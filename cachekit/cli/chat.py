"""`cachekit chat`: reads what the user types, and obeys the commands among it."""

import io
import sys
from collections.abc import Callable

from cachekit.cli.conversation import NOT_TEXT, Conversation, is_text
from cachekit.cli.textfile import MOST_TEXT
from cachekit.errors import CacheError
from cachekit.formatting import format_bytes

_HELP = """\
/help      Show this.
/reset     Start anew.
/bye       Leave, as Ctrl-D does.
Ctrl-C     Stop a reply and keep it, or clear the line. On an empty line, leave.
Alt-Enter  Begin another line. Pasted lines are one message too.
Up, Down   Go through your earlier messages. Ctrl-R searches them."""


def run_chat(conversation: Conversation) -> None:
    conversation.check_is_a_chat()
    earlier = [turn["content"] for turn in conversation.messages or () if turn["role"] == "user"]
    read = _from_a_terminal(earlier) if sys.stdin.isatty() else _from_a_pipe()
    while (text := read()) is not None and text.strip() != "/bye":
        if len(text) > MOST_TEXT:
            raise CacheError(f"A line is longer than {format_bytes(MOST_TEXT)}, which is the limit. Split it.")
        try:
            if text.strip() == "/help":
                print(_HELP, file=sys.stderr)
            elif text.strip() == "/reset":
                conversation.reset()
            elif not is_text(text):
                print(f"cachekit: {NOT_TEXT}", file=sys.stderr)
            elif text.strip():
                conversation.answer(text.rstrip("\r\n"), in_chat=True)
        except KeyboardInterrupt:
            print("Stopped.", file=sys.stderr)


def _from_a_pipe() -> Callable[[], str | None]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # or one bad byte would end the chat
    return lambda: sys.stdin.readline(MOST_TEXT + 1) or None


def _from_a_terminal(earlier: list[str]) -> Callable[[], str | None]:
    """The history stays in memory, so that nothing which is typed reaches the disk without `--save`."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.filters import Condition
    from prompt_toolkit.history import InMemoryHistory
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    keys.add("c-c", filter=Condition(lambda: bool(session.default_buffer.text)))(
        lambda event: event.current_buffer.reset()
    )
    history, output = InMemoryHistory(earlier), create_output(sys.stderr)
    session: PromptSession[str] = PromptSession("> ", history=history, key_bindings=keys, output=output)
    print("/help lists the commands, and /bye ends the chat.", file=sys.stderr)

    def read() -> str | None:
        try:
            return session.prompt()
        except EOFError:
            return None

    return read
