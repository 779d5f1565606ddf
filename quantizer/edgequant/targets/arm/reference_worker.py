"""A script that evaluates TOSA graphs on the reference model until its standard input closes.

It reads pickled `(graph, input arrays)` requests and writes pickled `(status, output arrays)`
replies. It imports neither edgequant nor torch, so that it starts quickly.
"""

import os
import pickle
import sys


def main() -> None:
    # The reference model prints from C++, which must not corrupt the replies.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    from tosa_tools import tosa_reference_model

    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        outputs, status = tosa_reference_model.run(*pickle.load(sys.stdin.buffer))
        pickle.dump((status.name, outputs), replies)
        replies.flush()


if __name__ == "__main__":
    main()
