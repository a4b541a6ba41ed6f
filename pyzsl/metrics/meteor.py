"""METEOR 1.5 for English, through the Java program in pycocoevalcap."""

import shutil
from collections.abc import Sequence
from importlib.util import find_spec


def check_meteor() -> None:
    if find_spec("pycocoevalcap") is None:
        raise ValueError(
            "METEOR needs the extra `meteor`: in pyzsl's checkout, run pip install '.[meteor]'"
        )
    if shutil.which("java") is None:
        raise ValueError(
            "METEOR is a Java program, and no `java` is on the PATH; install a Java runtime, such "
            "as Debian's default-jre-headless"
        )


def meteor(sentences: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """From 0 to 1, over the whole set. The text must hold no line break and no `|`."""
    check_meteor()
    from pycocoevalcap.meteor.meteor import Meteor

    scorer = Meteor()
    try:
        given = {row: [sentence] for row, sentence in enumerate(sentences)}
        return float(scorer.compute_score(dict(enumerate(references)), given)[0])
    except (OSError, ValueError) as error:
        scorer.meteor_p.kill()
        cause = scorer.meteor_p.communicate()[1].decode(errors="replace").strip()
        raise ValueError(f"METEOR's Java program failed: {cause or error}") from error
    finally:
        # After a failure or Ctrl-C its destructor would wait for this lock for ever.
        if scorer.lock.locked():
            scorer.lock.release()
