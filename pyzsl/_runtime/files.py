"""Writing a file so that a crash or a full disk leaves the previous one whole."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write; it replaces `path` if the block ends without an error."""
    path = Path(path)
    if path.exists() and not path.is_file() and not path.is_dir():
        # A rename would destroy a pipe or a device such as /dev/stdout.
        yield path
        return
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".pyzsl-{secrets.token_hex(8)}{path.suffix}")
    try:
        # Not mkstemp, whose files only their owner can read.
        temporary.touch(exist_ok=False)
        try:
            yield temporary
            with temporary.open("rb") as file:
                os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        if error.errno is None or error.filename not in (None, temporary, str(temporary)):
            raise
        # The caller has never heard of the temporary file.
        raise OSError(error.errno, error.strerror, str(path)) from error
